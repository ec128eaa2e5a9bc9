"""The scorer. Start reading at kernel.py; docs/internals.md has the overview."""
