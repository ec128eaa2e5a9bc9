"""The hard inputs of `top_k`, and the families of binaries that they go through. runner.py has its `Suite`."""
