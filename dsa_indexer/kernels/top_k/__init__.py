"""The kernel of `top_k`. Start reading at kernel.py; docs/kernel.md has the overview."""
