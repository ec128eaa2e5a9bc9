"""The suites, inputs, kernels and report of `top_k`."""
