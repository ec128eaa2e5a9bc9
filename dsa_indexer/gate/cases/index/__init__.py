"""The gate's cases for `index`, made of those of `score` and `top_k`."""
