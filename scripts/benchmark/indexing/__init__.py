"""The suites of `index`, on the inputs, peers and workers of those of `score`."""
