"""A hash of what a user's function does: its code, and the values and functions that it uses.

It reads the loaded bytecode, so comments, file names and the rest of the module do not count.
Libraries count by name alone. Pickle would not do: it stores an importable function by its name.
"""

import dis
import functools
import hashlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from fidicl_jax.io.modules import is_library

# Of a class: where it stands in its file, its prose, and caches.
_INCIDENTAL = {"__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def code_hash(*values: Any) -> str:
    """Returns a hash of functions, and of any plain values or arrays that go with them."""
    return _Walk(values).hash(values)[:16]


class _Walk:
    def __init__(self, roots: tuple[Any, ...]) -> None:
        # The functions' own packages are followed even where they are installed as libraries.
        modules = (getattr(getattr(root, "func", root), "__module__", None) for root in roots)
        self._packages = {str(name).partition(".")[0] for name in modules} - {"jax", "fidicl_jax"}
        self._open: list[int] = []  # the ids of the values that are being hashed
        self._known: dict[int, tuple[Any, str]] = {}  # holds each value, so that its id stays its

    def hash(self, value: Any) -> str:
        if id(value) in self._open:
            return "recursion"
        if id(value) not in self._known:
            self._open.append(id(value))
            parts = self._parts(value)
            if not isinstance(parts, bytes):
                parts = " ".join(map(self.hash, parts)).encode()
            self._open.pop()
            self._known[id(value)] = value, hashlib.sha256(parts).hexdigest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> bytes | list[Any]:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value).encode()
        if type(value) in (list, tuple):
            return [type(value).__name__, *value]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.hash, sorted(value, key=repr)))]
        if type(value) is dict:
            return ["dict", *value.items()]
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(value)
            content = array.tolist() if array.dtype == object else array.tobytes()
            return [array.dtype.name, array.shape, content]
        if isinstance(value, CodeType):
            return [_instruction(value, step) for step in dis.get_instructions(value)]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType) and self._is_own(value.__globals__):
            used = list(self._used(value))
            return [value.__code__, value.__defaults__, value.__kwdefaults__, used]
        if isinstance(value, type):
            if not self._is_own(_namespace(value.__module__)):
                return [value.__qualname__]
            members = {k: v for k, v in vars(value).items() if k not in _INCIDENTAL}
            return [value.__bases__, members]
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        return self._of_object(value)

    def _of_object(self, value: Any) -> list[Any]:
        if isinstance(value, jax.custom_jvp | jax.custom_vjp):  # whose gradients are the user's
            return [vars(value).get(name) for name in ("fun", "jvp", "fwd", "bwd")]
        if hasattr(value, "__wrapped__"):  # such as a jitted function
            return [getattr(value, "__name__", None), value.__wrapped__]
        if isinstance(value, FunctionType):  # a library's, which may hold the user's arguments
            return [value.__name__, _closure(value)]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a lock or an open file, which is no part of what is computed
            return [type(value)]
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _used(self, function: FunctionType) -> Iterator[Any]:
        """The values in its closure, the globals that it names, and what it imports."""
        steps = list(_all_instructions(function.__code__))
        found = _closure(function)
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.append(function.__globals__.get(step.argval))
            elif step.opname == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                for name in [step.argval, f".{step.argval}"] if package else [step.argval]:
                    with suppress(ImportError, ValueError):
                        found.append(importlib.import_module(name, package))
        names = [step.argval for step in steps if step.opcode in dis.hasname]
        opened = []
        for value in found:  # which grows, by those members of the user's modules that it names
            yield value
            if isinstance(value, ModuleType) and value not in opened and self._is_own(vars(value)):
                opened.append(value)
                found += [vars(value)[name] for name in names if name in vars(value)]

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        name = str(namespace.get("__name__"))
        if name.partition(".")[0] in sys.stdlib_module_names:
            return False
        if name.partition(".")[0] in self._packages or not namespace.get("__file__"):
            return True
        return not is_library(namespace["__file__"])


def _namespace(module: str) -> Mapping[str, Any]:
    """Returns a module's globals, or none for a file that was run by its path."""
    return vars(sys.modules[module]) if module in sys.modules else {}


def _closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that was never assigned
            values.append(cell.cell_contents)
    return values


def _instruction(code: CodeType, step: dis.Instruction) -> tuple[str, Any]:
    """Describes an instruction, with a constant by its value: a docstring shifts their indices."""
    if step.opcode in dis.hasconst:
        return step.opname, code.co_consts[step.arg or 0]
    return step.opname, step.argrepr or step.arg


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _all_instructions(inner)
