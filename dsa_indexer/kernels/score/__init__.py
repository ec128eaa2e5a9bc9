"""The scorer. Start reading at kernel.py; docs/scorer.md has the overview."""
