"""The exact top-k of a matrix of scores. Start reading at api.py."""
