"""Saves the inputs of a call before its launch, so that they outlive a crash."""

from dsa_indexer.capture.reading import load
from dsa_indexer.capture.recorder import Recorder

__all__ = ["Recorder", "load"]
