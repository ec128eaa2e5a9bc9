"""The output stage of `top_k` and `index`: from the winners of a row to its indices, values and count."""
