"""Other libraries' top-k interfaces, served by this kernel."""
