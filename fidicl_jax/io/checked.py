"""Checks settings and stored records against their annotations, with pydantic."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fidicl_jax.errors import InputError, quote

Count = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
DropoutRate = Annotated[float, Field(ge=0, le=0.99)]

_STRICT = ConfigDict(strict=True, revalidate_instances="always", arbitrary_types_allowed=True)
_WORDING = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "bool_type": "True or False",
    "dict_type": "a dict",
    "sequence_str": "a list",
}


def within(least: float, most: float) -> Any:
    """Returns the bounds of a number, as in `Annotated[int, within(1, 64)]`."""
    return Field(ge=least, le=most)


class Checked:
    """The base of a dataclass whose fields must match their annotations.

    No value is converted, since stored identities are hashes of the values as they were given.
    """

    def __post_init__(self) -> None:
        cls: Any = type(self)
        for name, adapter in _adapters(cls).items():
            check(adapter, getattr(self, name), f"{cls.__name__}.{name}")


@cache
def _adapters(cls: Any) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: TypeAdapter(hints[field.name], config=_STRICT) for field in fields(cls)}


def check(adapter: TypeAdapter[Any], value: Any, subject: str) -> None:
    """Raises an `InputError` that names `subject` if `value` is not of the adapter's type."""
    try:
        adapter.validate_python(value, strict=True)
    except ValidationError as error:
        # Each alternative of a union fails in its own way, and the deepest failure says the most.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
            raise cause from None
        wanted = _WORDING.get(problem["type"]) or problem["msg"].partition("should be ")[2]
        wanted = wanted.replace("an instance of Sequence", "a list")
        subject = subject if problem["input"] is value else f"a value in {subject}"
        raise InputError(
            f"{subject} must be {wanted or 'of another type'}, not {quote(problem['input'])}"
        ) from None
