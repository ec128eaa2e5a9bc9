"""The release, where every layer can read it."""

__version__ = "0.3.0"
