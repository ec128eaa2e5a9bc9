"""`index`: `top_k(score(...))` in one call, with no matrix of all the scores."""
