"""What replay knows of `score` alone."""
