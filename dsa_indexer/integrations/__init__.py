"""Puts the kernel into other libraries' models."""
