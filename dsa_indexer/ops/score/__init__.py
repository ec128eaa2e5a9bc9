"""`score`: the indexer's scores, from queries, keys and weights."""
