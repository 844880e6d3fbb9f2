"""Adds, relabels and removes a task's shots. A repeated call changes nothing more."""

import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from fidicl_jax.data.labels import first_spellings, label_key
from fidicl_jax.data.tables.columns import listing
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.predict.task import FewShotTask, Item

log = logging.getLogger(__name__)

_SHOWN = 5


def revised(
    task: FewShotTask,
    added: Mapping[int, Item],
    removed: Iterable[int | Item],
    source: str,
    named: Collection[str] = (),
    new_classes: Sequence[str] = (),
) -> FewShotTask:
    """Returns the task after these changes. The old shots and classes keep their order.

    Args:
        added: new shots by their row, from 1. One with the text of an old shot relabels that.
        removed: old shots, by number or by text.
        source: the name of `added`, for messages.
        named: classes that stay even if they lose their last shot.
        new_classes: classes to add besides the new shots' labels.
    """
    old = dict(zip(task.numbers, task.shots, strict=True))
    by_text: dict[Hashable, list[int]] = defaultdict(list)
    for number, shot in old.items():
        by_text[task.text_key(shot)].append(number)
    gone = _numbers_of(task, removed, by_text)
    shots = {number: shot for number, shot in old.items() if number not in gone}
    if not shots and not added:
        raise InputError("that would remove every shot")

    last, given = max(old, default=0), defaultdict[Hashable, list[Item]](list)
    for row, shot in added.items():
        if set(by_text.get(key := task.text_key(shot), ())) - gone:
            given[key].append(shot)
            last -= 1
        else:
            shots[last + row] = shot
    changed: dict[int, Item] = {}
    for key, (first, *others) in given.items():
        numbers = [number for number in by_text[key] if number not in gone]
        if {shot.label_keys for shot in (first, *others)} == {old[n].label_keys for n in numbers}:
            continue
        for other in others:
            if other.label_keys != first.label_keys:
                raise InputError(
                    f"{first.where} and {other.where} give shot {numbers[0]} different labels"
                )
        changed |= {
            number: first for number in numbers if old[number].label_keys != first.label_keys
        }
    for number, shot in changed.items():
        shots[number] = old[number]._replace(label=shot.label, labels=shot.labels)
    if skipped := len(given) - len({shot.where for shot in changed.values()}):
        log.info("Skipping %d shots that the classifier has already.", skipped)
    for number in [*changed][:_SHOWN]:
        was, now = (quote(", ".join(one[number].all_labels)) for one in (old, shots))
        text = quote(old[number].text)
        log.info("Replaced the label of shot %d, %s: it was %s, and is %s.", number, text, was, now)
    if len(changed) > _SHOWN:
        log.info("Replaced the labels of %d more shots.", len(changed) - _SHOWN)

    classes = _classes(task, [*shots.values()], named, new_classes)
    built = FewShotTask.build(
        [*shots.values()], classes, source=source, multi_label=task.multi_label, rows=[*shots]
    )
    return built.with_unlabelled(task.unlabelled)


def _numbers_of(
    task: FewShotTask, removed: Iterable[int | Item], by_text: Mapping[Hashable, list[int]]
) -> set[int]:
    known, found, lacking = set(task.numbers), set[int](), []
    for one in removed:
        numbers = {one} & known if isinstance(one, int) else by_text.get(task.text_key(one), ())
        found.update(numbers)
        if not numbers:
            lacking.append(str(one) if isinstance(one, int) else one.text)
    if lacking:
        warn(f"not removed, since the classifier has no such shot: {listing(lacking, _SHOWN)}")
    if found:
        log.info("Removed %d of %d shots.", len(found), len(known))
    return found


def _classes(
    task: FewShotTask, shots: Sequence[Item], named: Collection[str], new_classes: Sequence[str]
) -> list[str]:
    """Returns the old classes, less any that has lost its last shot, and then the new ones."""
    if not task.classes:
        return []
    labels = first_spellings([*new_classes, *(name for s in shots for name in s.all_labels)])
    staying = {*map(task.find, [*labels.values(), *named, *task.unshown])}
    # With several labels a row, the classes' places give a row of zeros and ones its meaning.
    kept = [c for place, c in enumerate(task.classes) if place in staying or task.multi_label]
    new = [labels[key] for key in sorted(labels.keys() - {"", *map(label_key, task.classes)})]
    if len(kept) + len(new) < 2:
        raise InputError("that would leave shots of a single class; two or more are needed")
    if dropped := [name for name in task.classes if name not in kept]:
        log.info("No shot has %s any more, so it is no longer a class.", listing(dropped))
    return [*kept, *new]
