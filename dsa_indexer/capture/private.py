"""Makes files and folders for their owner alone. A capture holds a model's activations, and the memory beside them."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def private_file(path: Path) -> Iterator[Path]:
    """Give a path to write to, which replaces `path` once the block has succeeded.

    The file is written inside a hidden, private folder, so nobody else can open it even for a moment, whatever mode
    the writer gives it.
    """
    with tempfile.TemporaryDirectory(prefix=".dsa-indexer-", suffix=".partial", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        partial.chmod(0o600)
        partial.replace(path)


def make_private_folder(folder: Path) -> None:
    """Make a folder and its missing parents, which `Path.mkdir` would leave to the umask. Others keep their mode."""
    for each in reversed([folder, *folder.parents]):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)
