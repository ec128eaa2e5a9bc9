"""Tells the user what an integration leaves to the other library."""

import functools
import logging

_logger = logging.getLogger("dsa_indexer")


@functools.cache
def say_once(message: str) -> None:
    _logger.warning("dsa_indexer: %s", message)
