"""Finds tasks and mixtures by name."""

import seqio

from fidicl_jax.data.mirror import mirror
from fidicl_jax.errors import InputError, unknown
from fidicl_jax.tasks.foreign import ForeignSource
from fidicl_jax.tasks.registry import add_mixture, find_task
from fidicl_jax.tasks.source import TextSource

# Each holds the mirrored part of some training mixtures.
MIRROR_MIXTURES = {
    "mirror_p3": ["p3_train"],
    "mirror_tasksource": ["tasksource_train"],
    "mirror_heads": ["tasksource_heads"],
    "mirror_train": ["p3_train", "tasksource_train"],
}


def register_mirror() -> None:
    """Registers the mixtures of what the mirror holds, in place of another mirror's."""
    for name, parents in MIRROR_MIXTURES.items():
        seqio.MixtureRegistry.remove(name)
        tasks = [task for parent in parents for task in seqio.MixtureRegistry.get(parent).tasks]
        if present := [task for task in tasks if task.source.is_mirrored()]:
            add_mixture(name, present)


def names() -> set[str]:
    """Returns the names of all the registered tasks and mixtures."""
    return {*seqio.MixtureRegistry.names(), *seqio.TaskRegistry.names()}


def mixture_names() -> list[str]:
    return sorted({*seqio.MixtureRegistry.names(), *MIRROR_MIXTURES})


def find(name: str) -> seqio.Task | seqio.Mixture:
    """Returns a task or a mixture, or raises an `InputError` with the nearest names."""
    if name in MIRROR_MIXTURES:
        register_mirror()
        if name not in seqio.MixtureRegistry.names():
            lack = f"{mirror()} has none of its tasks" if mirror() else "give one with --data-dir"
            raise InputError(f"{name} is what a mirror holds; {lack}")
    if name not in names():
        raise unknown("task or mixture", name, {*names(), *MIRROR_MIXTURES})
    return seqio.get_mixture_or_task(name)


def all_tasks() -> list[seqio.Task]:
    return [seqio.TaskRegistry.get(name) for name in sorted(seqio.TaskRegistry.names())]


def tasks_of(name: str) -> list[seqio.Task]:
    """Returns the tasks of a mixture, or the one task, each as it was last registered."""
    return [find_task(task.name) or task for task in seqio.get_subtasks(find(name))]


def source_of(task: seqio.Task) -> TextSource:
    """Returns the task's text source, which wraps the task if it is a plain seqio one."""
    return task.source if isinstance(task.source, TextSource) else ForeignSource(task)
