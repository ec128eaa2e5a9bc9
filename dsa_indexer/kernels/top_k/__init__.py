"""The kernel of `top_k`. Start reading at kernel.py; docs/internals.md has the overview."""
