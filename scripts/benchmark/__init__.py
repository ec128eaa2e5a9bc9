"""The project's benchmark: `python -m scripts.benchmark --help`."""
