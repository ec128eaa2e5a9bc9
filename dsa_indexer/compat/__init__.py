"""Other libraries' interfaces, served by these kernels."""
