"""Converts cells of any type to text or JSON."""

import datetime
import json
import math
from typing import Any

import numpy as np

# JSON allows these raw, but many readers of JSON Lines take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def as_text(value: Any) -> str:
    """Returns a cell as a person would type it. Text such as "NA" or "01" stays as it is."""
    match value:
        case np.number() | np.bool_():
            return as_text(value.item())
        case None:
            return ""
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer() and abs(value) <= 2**53:
            return str(int(value))
        case bool() | list() | tuple() | dict():
            return as_json(value)
        case bytes():
            return value.decode(errors="backslashreplace")
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


def as_json(value: Any) -> str:
    """Returns strict JSON on one line. NaN and infinities, which JSON lacks, become null."""
    text = json.dumps(value, ensure_ascii=False, default=as_text)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text.translate(_LINE_BREAKS)


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()
