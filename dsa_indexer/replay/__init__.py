"""Runs saved inputs again, in a child process, and says what happened."""
