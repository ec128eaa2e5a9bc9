"""The regression gate: the inputs that have broken top-k kernels, run through every variant of this one."""
