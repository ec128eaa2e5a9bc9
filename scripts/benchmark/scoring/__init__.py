"""The suites of `score`. They share the command, the clocks and the reports with those of `top_k`."""
