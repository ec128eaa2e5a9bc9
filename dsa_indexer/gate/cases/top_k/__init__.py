"""The gate's cases for `top_k`."""
