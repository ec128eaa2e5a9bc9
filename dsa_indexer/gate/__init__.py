"""The regression gate: the inputs that have broken other kernels, run through every variant of ours."""
