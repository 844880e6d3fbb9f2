"""Matches a file's column names to the roles that the caller needs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fidicl_jax.data.tables.cells import as_text
from fidicl_jax.errors import InputError, quote

_FLAGS = {"text": "--text-column", "label": "--label-column"}


def name_key(name: Any) -> str:
    """Normalises a column's name, so that "My Text", "my-text" and "my_text" are equal."""
    return re.sub(r"[\s_-]+", "_", as_text(name).strip().casefold())


def unique_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Keeps the first use of each name, numbers its repeats, and names blanks by position."""
    used = set(reserved)
    taken = used.union(names)
    result = []
    last: dict[str, int] = {}  # or many repeats of one name would take quadratic time
    for position, name in enumerate(names, 1):
        if not name or name in used:
            stem = name or "column"
            number = last.get(name, 2) if name else position
            repeated = name
            while (name := f"{stem}_{number}") in taken:
                number += 1
            taken.add(name)
            last[repeated] = number
        used.add(name)
        result.append(name)
    return result


def listing(names: Sequence[str], most: int = 16) -> str:
    """Returns the first few names, quoted, for a message."""
    shown = ", ".join(quote(name, 30) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


@dataclass(frozen=True)
class ColumnRoles:
    """The column names accepted for each role, such as "text", in order of preference."""

    wanted: Mapping[str, Sequence[str]]
    optional: Mapping[str, Sequence[str]]

    def count(self, cells: Sequence[str]) -> tuple[int, int]:
        """Returns how many wanted and optional roles the cells would fill as a header."""
        keys = set(map(name_key, set(cells)))
        wanted, optional = (
            sum(not keys.isdisjoint(map(name_key, names)) for names in roles.values())
            for roles in (self.wanted, self.optional)
        )
        return wanted, optional

    def locate(self, where: str, header: Sequence[str], hint: str = "") -> dict[str, int]:
        """Returns each role's column position. `hint` ends the error for a missing column."""
        keys = [name_key(name) for name in header]
        found = {}
        for role, names in {**self.optional, **self.wanted}.items():
            key = next((key for key in map(name_key, names) if key in keys), None)
            if key is not None:
                same = [name for name, other in zip(header, keys, strict=True) if other == key]
                if len(same) > 1:
                    raise InputError(
                        f"{where}: the columns {listing(same)} could each be the {role}; "
                        "rename all but one"
                    )
                found[role] = keys.index(key)
            elif role in self.wanted:
                remedy = (
                    f"Name it with {_FLAGS[role]}"
                    if role in _FLAGS
                    else "Add it, or mend the template or flag that names it"
                )
                raise InputError(
                    f"{where}: no column {' or '.join(map(quote, names))}; "
                    f"found {listing(list(filter(None, header)))}. {remedy}{hint}"
                )
        return found
