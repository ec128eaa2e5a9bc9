"""What replay knows of `index` alone."""
