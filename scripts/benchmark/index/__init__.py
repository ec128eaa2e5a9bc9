"""The suites, kernels and report of `index`. Its inputs are those of `score`."""
