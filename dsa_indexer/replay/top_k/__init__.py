"""What replay can do for `top_k` alone: read other programs' files, run other kernels, and explain the scores."""
