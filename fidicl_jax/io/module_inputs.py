"""The files that users' modules depend on, so that a start sees a change without running them."""

import site
import sys
import sysconfig
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from fidicl_jax.data.store import file_stamp
from fidicl_jax.io.paths import cache_dir

# Code with these names may give other tasks, though no file that Python opened has changed.
_UNTRACEABLE = (
    "environ getenv expandvars argv glob iglob rglob listdir iterdir scandir walk exists isfile "
    "is_file subprocess urllib requests httpx datasets pyarrow polars pandas sqlite3 datetime"
)
_stamps: dict[str, str | None] = {}
_opened: list[set[str]] = []  # a set while a module runs


def files() -> dict[str, str | None] | None:
    """With their stamps, for all the modules so far. None if they may depend on more."""
    for name in _stamps:
        if name.endswith(".py"):
            with tokenize.open(name) as code:
                words = {token.string for token in tokenize.generate_tokens(code.readline)}
            if words.intersection(_UNTRACEABLE.split()):
                return None
    return dict(_stamps)


@contextmanager
def watching(names: Sequence[str]) -> Iterator[None]:
    """Notes what these modules import and open while they load, installed libraries apart."""
    if not names:
        yield
        return
    _listen()
    _opened.append(set())
    before = set(sys.modules)
    try:
        yield
    finally:
        found = _opened.pop()
    own = {name for name in names if name.endswith(".py")}
    packages = {name.partition(".")[0] for name in names if name not in own}
    for name, module in list(sys.modules.items()):
        is_own = name.partition(".")[0] in packages
        file = getattr(module, "__dict__", {}).get("__file__")  # which wakes no lazy module
        if file and (is_own or name not in before):
            (own if is_own else found).add(file)
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    ours = Path(__file__).parents[1]
    others = [*map(Path, (*libraries, "/proc", "/sys", "/dev")), ours, ours / "tasks", cache_dir()]
    skipped = [one.resolve() for one in others]
    for name in found | own:
        path = Path(name).absolute()
        theirs = name not in own and any(map(path.resolve().is_relative_to, skipped))
        if path.is_file() and not theirs and "__pycache__" not in path.parts:
            _stamps.setdefault(str(path), file_stamp(path))


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _opened and isinstance(arguments[0], str | Path):
            _opened[-1].add(str(arguments[0]))

    sys.addaudithook(note)
