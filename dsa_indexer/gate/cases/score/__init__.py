"""The gate's cases for `score`."""
