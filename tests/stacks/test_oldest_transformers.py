"""Every indexer of the oldest supported transformers."""

from loading import use

use("oldest_transformers")

from every_indexer import *  # noqa: F403

from dsa_indexer.integrations.transformers import indexers


def test_this_is_the_oldest_supported_release():
    assert indexers.VERSION == indexers.OLDEST
