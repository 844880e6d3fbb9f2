"""Lists what users' programs may rely on, as one fact a line. A later release only adds lines."""

import argparse
import importlib
import inspect
from contextlib import suppress
from pathlib import Path
from unittest import mock

# Besides `fidicl_jax.__all__`. The last three stand in the examples of its checkpoints page.
_DOCUMENTED = (
    "fidicl_jax.tasks.add_task",
    "fidicl_jax.cli.main.main",
    "fidicl_jax.model.checkpoint.load_checkpoint",
    "fidicl_jax.model.checkpoint.export_checkpoint",
    "fidicl_jax.model.record.Record",
)
# The words that a flag or a gin name takes, where argparse does not know them. If one of these
# tables moves, mend its place here.
_VALUES = {
    "method": ["fusion.methods.METHODS", "fusion.methods.OTHER_NAMES"],
    "layout": ["model.record.LAYOUTS"],
    "ensemble-rule": ["model.record.ENSEMBLE_RULES"],
    "dtype": ["model.runtime.DTYPES"],
    "attention": ["model.kernels.KERNELS"],
    "optimizer": ["training.config.OPTIMIZERS"],
    "schedule": ["training.config.SCHEDULES"],
    "rates": ["data.episodes.RATES"],
    "perturbation": ["data.perturbations.PERTURBATIONS"],
    "suite": ["data.paper.SUITES", "data.paper.HELD_OUT"],
    "upstream": ["crosstask.crossfit.upstream.METHODS"],
    "partition": ["crosstask.crossfit.partition.PARTITIONS"],
    "metric": ["data.metrics.METRICS"],
    "router": ["crosstask.experts.settings.ROUTERS"],
    "selection": ["crosstask.experts.settings.LEARNT", "crosstask.experts.settings.BASELINES"],
    "task-vectors": ["crosstask.experts.settings.VECTORS"],
    "predictor": ["crosstask.forecast.baselines.BASELINES"],
    "bench-part": ["bench.suite.PARTS"],
    "accelerator": ["training.accelerators.ACCELERATORS"],
}


def commands():
    for name in _subcommands(_parser()):
        yield from _arguments(f"fidicl {name}", _subcommands(_parser(name))[name])
    yield from (f"fidicl {flag}" for one in _parser()._actions for flag in one.option_strings)


def gin():
    import gin

    list(commands())  # whose modules register the names
    for selector, one in sorted(gin.config._REGISTRY.items()):
        if selector.startswith("fidicl."):
            yield selector
            for name, parameter in inspect.signature(one.wrapped).parameters.items():
                yield f"{selector}.{name}"
                if parameter.default is parameter.empty:
                    yield f"{selector} requires {name}"
    packaged = Path(_find("fidicl_jax.__file__")).with_name("gin")
    yield from sorted(path.relative_to(packaged).as_posix() for path in packaged.rglob("*.gin"))


def values():
    for kind, places in _VALUES.items():
        yield from (f"{kind} {word}" for place in places for word in _find(f"fidicl_jax.{place}"))


def tasks():
    catalog = _find("fidicl_jax.tasks.catalog")
    return [*catalog.mixture_names(), *(task.name for task in catalog.all_tasks())]


def python():
    """It fits a classifier, so it runs in a release's folder."""
    import fidicl_jax

    for name in [*(f"fidicl_jax.{name}" for name in fidicl_jax.__all__), *_DOCUMENTED]:
        found = _find(name)
        if inspect.isclass(found) and issubclass(found, Exception):
            yield from (f"{name} is a {base.__name__}" for base in found.__mro__[1:-2])
        else:
            yield from _signature(name, found)

    texts = ["my refund", "the invoice", "my price", "the van", "my box", "the parcel"]
    classifier = fidicl_jax.FewShotClassifier("model").fit(texts, [*"aaabbb"])
    own = {name for name in dir(classifier) if not name.startswith("_")}
    # scikit-learn's other methods come and go with its own releases.
    for name in sorted(own - set(dir(_find("sklearn.base.BaseEstimator")))):
        if inspect.ismethod(found := getattr(classifier, name)) and "_request" not in name:
            yield from _signature(f"classifier.{name}", found)
        elif "_request" not in name:
            yield f"classifier.{name}"
    yield from (f"classifier.explain gives {key}" for key in classifier.explain(texts[:1])[0][0])
    yield from (f"classifier.self_check_.{name}" for name in vars(classifier.self_check_))
    checkpoint = fidicl_jax.load_checkpoint("model")
    yield from (f"checkpoint.{name}" for name in vars(checkpoint))


KINDS = {listing.__name__: listing for listing in (commands, gin, values, python, tasks)}


def broken(released, today):
    """What has gone, and what is required that was not. A requirement may be dropped."""
    gone = [
        line
        for line in released
        if line not in today and " requires " not in line
        if f"{line.rpartition(' ')[0]} VALUE" not in today  # a flag may come to take any word
    ]
    added = sorted(line for line in set(today) - set(released) if " requires " in line)
    return sorted(gone) + [line for line in added if line.partition(" requires ")[0] in released]


def _find(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _parser(*words):
    """The parser that `main` builds for these words, caught before it parses them."""
    catching = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with catching as parse, suppress(SystemExit):
        _find("fidicl_jax.cli.main.main")(list(words))
    return parse.call_args.args[0]


def _subcommands(parser):
    groups = [one for one in parser._actions if isinstance(one, argparse._SubParsersAction)]
    return groups[0].choices if groups else {}


def _arguments(command, parser):
    yield command
    place = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
            continue
        place += not action.option_strings
        for name in action.option_strings or [f"(argument {place})"]:
            if action.nargs in (0, "?", "*"):
                yield f"{command} {name}"
            if action.nargs != 0:
                words = action.choices or ["VALUE"]
                yield from (f"{command} {name} {word}" for word in words)
            if action.nargs in ("+", "*") or isinstance(action, argparse._AppendAction):
                yield f"{command} {name} repeats"
            if action.required:
                yield f"{command} requires {name}"
    for name, inner in _subcommands(parser).items():
        yield from _arguments(f"{command} {name}", inner)


def _signature(name, function):
    yield name
    for place, one in enumerate(inspect.signature(function).parameters.values(), 1):
        if one.kind is one.VAR_KEYWORD:
            yield f"{name}(**)"
            continue
        if one.kind is not one.POSITIONAL_ONLY:
            yield f"{name}({one.name}=)"
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{name} takes {one.name} as argument {place}"
        if one.default is one.empty:
            yield f"{name} requires {one.name}"
