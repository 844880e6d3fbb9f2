"""Replace a file whole or not at all."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path beside `path`, which takes its place if the block succeeds.

    The caller creates the file, so it gets the usual permissions, or those of the file it
    replaces. A symbolic link keeps pointing at the new content.
    """
    target = path.resolve()
    temporary = target.with_name(f".fidicl-{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
