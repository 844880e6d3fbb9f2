"""Users' Jinja templates, run in a sandbox."""

from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from fidicl_jax.errors import InputError

MAX_RENDERED = 20_000_000  # characters


class Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, which also refuses arithmetic that would fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for many, times in ((left, right), (right, left)):
            repeats = isinstance(many, str | list | tuple) and isinstance(times, int)
            if repeats and len(many) * times > MAX_RENDERED:
                raise OverflowError("the repeated value is too long")
        if operator == "**":
            float(left) ** right  # overflows at once where whole numbers would grind on
        return super().call_binop(context, operator, left, right)


class Template:
    def __init__(self, source: str, environment: Sandbox | None = None) -> None:
        environment = environment or Sandbox(undefined=jinja2.StrictUndefined)
        try:
            tree = environment.parse(source)
            # A column may be named like one of Jinja's functions, such as `range`.
            called = {getattr(call.node, "name", "") for call in tree.find_all(jinja2.nodes.Call)}
            environment.globals = {k: v for k, v in environment.globals.items() if k in called}
            self.variables = sorted(jinja2.meta.find_undeclared_variables(tree))
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the template is broken at line {error.lineno}: {error.message}"
            ) from None

    def render(self, values: Mapping[str, Any], where: str = "") -> str:
        parts, size = [], 0
        try:
            for part in self._template.generate(values):
                parts.append(part)
                if (size := size + len(part)) > MAX_RENDERED:
                    raise OverflowError(f"it gives over {MAX_RENDERED:,} characters")
        except Exception as error:  # an expression can raise anything
            raise InputError(f"{where}: the template failed: {error}".removeprefix(": ")) from None
        return "".join(parts)


def check_one_template(task: str, template: object) -> None:
    """Refuses several templates where a task's one `template` belongs."""
    if not isinstance(template, str | None):
        raise InputError(
            f"the template of {task} must be one text; for several, give "
            'templates={"first": ..., "second": ...}'
        )
