"""Each model's indexer layer in vLLM and in SGLang, with the plugin off and on. tests/stacks uses the same layers."""
