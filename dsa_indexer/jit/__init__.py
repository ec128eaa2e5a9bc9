"""From a config to a callable kernel. The DSL is imported by the first load, not by this package."""
