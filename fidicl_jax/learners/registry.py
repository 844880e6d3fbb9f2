"""The one place where a name, as `--fusion` takes it, becomes a learner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from fidicl_jax.errors import InputError, quote, unknown, warn
from fidicl_jax.fusion.causal_engine import CausalEngine
from fidicl_jax.fusion.causal_layout import layout_for
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.methods import (
    METHODS,
    OTHER_NAMES,
    READOUT,
    ZERO_SHOT,
    Method,
    Scoring,
    check_new_name,
    identity_of,
)
from fidicl_jax.fusion.scorer import own_params
from fidicl_jax.io import modules
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.learners.base import Learner
from fidicl_jax.learners.causal import CausalLearner, causal_method
from fidicl_jax.learners.custom import CustomLearner, UserLearner
from fidicl_jax.learners.finetuning import FineTuner
from fidicl_jax.learners.fusion import FusionLearner
from fidicl_jax.learners.readout.features import VectorSource
from fidicl_jax.learners.readout.learner import Readout
from fidicl_jax.learners.readout.reader import T5Reader
from fidicl_jax.learners.tuning import BASELINES, FineTune
from fidicl_jax.model.causal import CausalLM
from fidicl_jax.model.checkpoint import Checkpoint

# Users' learners. A fusion method of the same name was registered later, and so comes first.
FACTORIES: dict[str, Callable[[Checkpoint], UserLearner]] = {}


def add_learner(name: str, factory: Callable[[Checkpoint], UserLearner]) -> None:
    """Registers a way to learn from shots, for evaluation and prediction.

    The name then works wherever a fusion method's does, except in training and generation. A
    learner or method of yours with the same name is replaced. `examples/prototypes.py` is one.

    Args:
        name: what `--fusion` and `fusion=` will call it: a-z, digits and hyphens.
        factory: `factory(checkpoint)` returns `learn`, `learn(shots)` returns `score`, and
            `score(queries)` gives, for each query in order, one finite number for each of its
            choices. The highest wins, and their softmax gives the probabilities. Each shot and
            query has `input` (token ids), `span` (the text's start and end within `input`, or None
            if it is all text) and `choices` (tuples of token ids). A shot's `target` is its right
            choice. `queries` is an iterator, which may be long. A saved classifier keeps only the
            shots, and calls `learn` again when it is loaded.

    Raises:
        InputError: the name is malformed or built in, or `factory` cannot be called.
    """
    check_new_name(name)
    if not callable(factory):
        raise InputError(f"{name}: the factory must be a function, not {quote(factory)}")
    modules.register(FACTORIES, name, factory)
    METHODS.pop(name, None)


def known_names() -> list[str]:
    """Returns every name that `--fusion` takes at present, `auto` included."""
    return list(dict.fromkeys([*OTHER_NAMES, *METHODS, *FACTORIES]))


def check_name(name: str) -> None:
    """Raises an `InputError`, with the nearest names, unless `name` is known."""
    if name not in known_names():
        raise unknown("fusion method", str(name), known_names())


def code_identity(name: str) -> str:
    """Returns a hash of the code of a user's method or learner, or "" for any other name."""
    if name in METHODS:
        return identity_of(METHODS[name])
    return code_hash(FACTORIES[name]) if name in FACTORIES else ""


def make_engine(checkpoint: Checkpoint, mesh: Mesh | None = None) -> Engine:
    if isinstance(checkpoint.model, CausalLM):
        return CausalEngine(checkpoint.model, mesh)
    if checkpoint.record.windows:
        raise InputError(f"--windows is for decoder-only models, and {checkpoint.name} is a T5")
    return Engine(checkpoint.model, mesh, attention=checkpoint.attention)


def make_learner(
    name: str,
    checkpoint: Checkpoint,
    *,
    engine: Engine | None = None,
    tuning: FineTune | None = None,
) -> Learner:
    """Makes the learner called `name`, with the layout and scoring rule of `checkpoint.record`.

    Args:
        name: any known name but `auto`, which `resolve_auto` turns into one.
        checkpoint: the model. Replace its record to choose another layout or scoring rule.
        engine: an engine for that model to share with other learners. By default it makes one.
        tuning: a fine-tuning baseline's settings, where they are not the paper's.

    Raises:
        InputError: nothing is registered under the name.
    """
    record, tokenizer = checkpoint.record, checkpoint.tokenizer
    layout = layout_for(record.layout, tokenizer)
    if name in FACTORIES and name not in METHODS:
        code = code_identity(name)  # before the factory runs, since it may change what it reads
        return CustomLearner(name, FACTORIES[name](checkpoint), code, layout)
    if name not in (READOUT, *BASELINES, *METHODS):
        raise InputError(f"the method {quote(name)} is not built in; import its module first")
    engine = engine or make_engine(checkpoint)
    if name in BASELINES:
        if checkpoint.is_causal:
            raise InputError(
                f"{checkpoint.name} is a decoder-only model, and only a T5 can be trained"
            )
        return FineTuner(engine, tokenizer, tuning or BASELINES[name]())
    if name == READOUT:
        return make_readout(checkpoint, engine=engine)
    return fusion_learner(METHODS[name], checkpoint, engine)


def make_readout(
    checkpoint: Checkpoint | None,
    sources: Sequence[VectorSource] = (),
    engine: Engine | None = None,
) -> Readout:
    """Makes a readout on a T5's features, on other `sources` of vectors, or on both."""
    if checkpoint is None:
        return Readout(None, sources)
    engine = engine or make_engine(checkpoint)
    layout = layout_for(checkpoint.record.layout, checkpoint.tokenizer)
    return Readout(T5Reader(engine, checkpoint.tokenizer, layout, _scoring(checkpoint)), sources)


def fusion_learner(method: Method, checkpoint: Checkpoint, engine: Engine | None = None) -> Learner:
    """Makes the learner of a fusion method, whether or not its name is still registered."""
    engine = engine or make_engine(checkpoint)
    layout = layout_for(checkpoint.record.layout, checkpoint.tokenizer)
    if checkpoint.is_causal:
        method = causal_method(method.name, checkpoint.record.windows)
        return CausalLearner(engine, method, layout, _scoring(checkpoint))
    params = own_params(checkpoint, method)
    return FusionLearner(engine, method, layout, _scoring(checkpoint), params)


def _scoring(checkpoint: Checkpoint) -> Scoring:
    return Scoring(checkpoint.record.ensemble_rule, checkpoint.record.length_normalize)


def make_learners(
    checkpoint: Checkpoint,
    names: Iterable[str],
    mesh: Mesh | None = None,
    tunings: Mapping[str, FineTune] = {},
) -> dict[str, Learner]:
    """Makes several learners that share one engine. `tunings` holds the baselines' settings."""
    engine = make_engine(checkpoint, mesh)
    return {
        name: make_learner(name, checkpoint, engine=engine, tuning=tunings.get(name))
        for name in names
    }


class Resolved(NamedTuple):
    """A learner's name, and a clause that tells the user why it was chosen."""

    name: str
    reason: str


def resolve_auto(
    checkpoint: Checkpoint, *, has_shots: bool = True, fallback: str = READOUT
) -> Resolved:
    """Says which learner `auto` stands for.

    It is zero-shot without shots. With them, it is the method that the checkpoint was trained for,
    or `fallback` if there is none.

    Raises:
        InputError: the checkpoint was trained for a user's method that is not registered.
    """
    trained_for = checkpoint.record.fusion
    if not has_shots:
        return Resolved(ZERO_SHOT.name, "there are no shots")
    if checkpoint.is_causal:
        return Resolved(fallback, "it is the default for a decoder-only model")
    if trained_for is None:
        reason = f"{checkpoint.name} was not trained for fusion, which would harm it"
        return Resolved(fallback, reason)
    if trained_for not in METHODS:
        raise InputError(
            f"{checkpoint.name} was trained for the method {quote(trained_for)}, which is not "
            "built in; import the module that adds it, as with --module"
        )
    return Resolved(trained_for, f"{checkpoint.name} was trained for it")


def warn_if_untrained(name: str, checkpoint: Checkpoint, layout: str | None = None) -> None:
    """Warns if `name` is a fusion method other than the one that the checkpoint was trained for."""
    trained_for = checkpoint.record.fusion
    if name not in METHODS or name == trained_for or checkpoint.is_causal:
        return
    if trained_for is not None:
        warn(f"{checkpoint.name} was trained for {trained_for}, not {name}")
    elif name != ZERO_SHOT.name:
        warn(
            f"{checkpoint.name} was not trained for {name}, as far as its files say, so "
            f"that may score below zero-shot or auto. {layout_note(checkpoint, layout)}"
        )


def layout_note(checkpoint: Checkpoint, layout: str | None = None) -> str:
    """Returns advice for a checkpoint that records no method, as a renamed one of the paper's."""
    layout = layout or checkpoint.record.layout
    if checkpoint.is_causal:
        return f"It is read in the {layout} layout"
    advice = "" if layout == "paper" else " and give --layout paper"
    return (
        f"It is read in the {layout} layout; if it is one of the paper's checkpoints, "
        f"name its method with --fusion{advice}"
    )
