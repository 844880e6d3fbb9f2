"""Applies Excel's number formats that pad with zeros, which show the number 123 as 00123."""

import re

_DIGIT = "\0"  # in a pattern, since quoted text may hold zeros of its own
# A colour or locale, padding, an escaped character, quoted text, or a character that is a code.
_TOKEN = re.compile(r'\[[^\]]*\]|[_*].|\\(.)|"([^"]*)"|(.)')


def zero_pattern(code: str) -> str:
    """Returns a pattern for `padded` from a format like 000-00-0000, or "" for other formats."""
    tokens = _TOKEN.findall(code.partition(";")[0])
    codes = "".join(bare for _, _, bare in tokens)
    if (
        codes.count("0") < 2
        or re.search(r"[#?.,%]|[Ee][-+]0", codes)
        or re.search(r"\[[<>=]", code)
    ):
        return ""
    return "".join(_DIGIT if token[-1] == "0" else "".join(token) for token in tokens)


def padded(pattern: str, number: int) -> str:
    """Returns `number` as a spreadsheet shows it in this pattern."""
    first, *parts = pattern.split(_DIGIT)
    digits = str(number).zfill(len(parts))
    extra = len(digits) - len(parts)  # digits that the pattern has no place for come first
    return first + digits[:extra] + "".join(map(str.__add__, digits[extra:], parts))
