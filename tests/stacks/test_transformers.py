"""Every indexer of the newest supported transformers."""

from loading import use

use("transformers")

from every_indexer import *  # noqa: F403

from dsa_indexer.integrations.transformers import indexers


def test_this_is_the_newest_supported_release():
    assert indexers.VERSION == indexers.NEWEST
