"""The suites, inputs, kernels and report of `score`."""
