"""Warns of shots that the model cannot tell apart."""

from collections.abc import Sequence
from typing import Any

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import warn
from fidicl_jax.model.tokenizer import Tokenizer
from fidicl_jax.predict.task import Item


def warn_of_repeats(
    shots: Sequence[Item], supports: Sequence[Example], tokenizer: Tokenizer | None
) -> None:
    """Compares shots by their tokens, which is all that the model can tell them apart by."""
    first: dict[Any, Item] = {}
    pairs = [(first.setdefault(e.identity, s), s) for s, e in zip(shots, supports, strict=True)]
    clashes = [(a, b) for a, b in pairs if (a.label, {*a.labels}) != (b.label, {*b.labels})]
    if len(first) == 1 < len(shots):
        sameness, cause = _sameness(shots, tokenizer)
        warn(f"the shots all {sameness}, so nothing can be learnt from them{cause}")
    elif clashes:
        more = f" ({len(clashes):,} pairs do)" if clashes[1:] else ""
        earlier, later = clashes[0]
        sameness, cause = _sameness([earlier, later], tokenizer)
        warn(f"{earlier.where} and {later.where} {sameness} but different labels{more}{cause}")


def _sameness(shots: Sequence[Item], tokenizer: Tokenizer | None) -> tuple[str, str]:
    """Says what shots with the same tokens have in common, and why if their texts differ."""
    texts = {" ".join(" ".join(map(str, shot.fields.values())).split()) for shot in shots}
    if len(texts) == 1:
        return "have the same text" if all(texts) else "have the same vector", ""
    if tokenizer is None:
        return "are the same to the model", ""
    tokens = {tuple(tokenizer.encode(text)) for text in texts}
    if len(tokens) > 1:
        cause = "what differs is cut off, or is left out by the template"
    elif tokenizer.unk in tokens.pop():
        cause = (
            "the tokenizer cannot read the characters in which they differ; "
            "use a model whose tokenizer knows their language"
        )
    else:
        cause = "they differ only in forms of a character that the tokenizer merges"
    return "have the same tokens", f": {cause}"
