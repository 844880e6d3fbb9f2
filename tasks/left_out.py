"""Names every annotation of tasksource that is not registered, with the reason."""

from collections.abc import Iterator
from typing import NamedTuple

import tasksource
from tasksource import eval_only, parked

from fidicl_jax.tasks.tasksource_tasks import reason_to_leave_out


class LeftOut(NamedTuple):
    catalog: str  # english, multilingual, vision, eval_only or parked
    id: str  # the library's
    reason: str  # a predicate, whose subject is the annotation


def left_out() -> Iterator[LeftOut]:
    """Yields the annotations, catalog by catalog. It reads no data."""
    for catalog, multilingual in (("english", False), ("multilingual", True)):
        hard, soft = (
            tasksource.list_tasks(multilingual=multilingual, soft=s) for s in (False, True)
        )
        reasons = dict.fromkeys(soft.id, "has only soft labels: a distribution for each row")
        reasons |= {task.id: reason_to_leave_out(task) or "" for task in hard.itertuples()}
        yield from (LeftOut(catalog, name, why) for name, why in sorted(reasons.items()) if why)
    for name in sorted(set(tasksource.list_tasks(vision=True).id)):
        yield LeftOut("vision", name, "needs images")
    for catalog, module, why in (
        ("eval_only", eval_only, "is kept out of training by tasksource"),
        ("parked", parked, "is set aside by tasksource"),
    ):
        for name, value in sorted(vars(module).items()):
            if isinstance(value, tasksource.Preprocessing):
                yield LeftOut(
                    catalog, name, f"{why}: {module.REASONS.get(name, 'no reason given')}"
                )
