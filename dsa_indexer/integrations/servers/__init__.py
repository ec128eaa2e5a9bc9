"""The plugins for vLLM and SGLang. `dsa_indexer_plugins` has their entry points."""
