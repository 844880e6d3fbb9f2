"""The fusion methods on a decoder-only model. All of them cache their shots."""

from collections.abc import Sequence
from dataclasses import replace

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, warn
from fidicl_jax.fusion.causal_engine import latest_start, lay_out_windows
from fidicl_jax.fusion.causal_layout import CausalLayout
from fidicl_jax.fusion.layout import Arrangement
from fidicl_jax.fusion.methods import ZERO_SHOT, Method
from fidicl_jax.learners.base import Fitted, State, SupportSet
from fidicl_jax.learners.fusion import FusionLearner
from fidicl_jax.model.checkpoint import Checkpoint

_METHODS = {
    ZERO_SHOT.name: ZERO_SHOT,
    "concat": Method("concat", "cached", windows=1),
    "ensemble": Method("ensemble", "cached", pass_per_shot=True, windows=1),
    "fid": Method("fid", "cached"),
}
METHOD_NAMES = tuple(_METHODS)


def causal_method(name: str, windows: int | None) -> Method:
    """Returns the method's form for a decoder-only model. `windows` matters only to fid."""
    if name not in _METHODS:
        raise InputError(
            f"{name} needs a T5; a decoder-only model has {', '.join(_METHODS)} and auto"
        )
    return replace(_METHODS[name], windows=windows) if name == "fid" else _METHODS[name]


class CausalLearner(FusionLearner):
    """A query sees as many whole shots as leave room for it. The last of a window go first."""

    can_generate = False

    def hold(self, queries: Sequence[Example]) -> Sequence[Example]:
        return queries

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        shots = [] if self.method is ZERO_SHOT else supports.tokenize()
        # Queries are taken to be like the shots.
        if dropped := self.count_dropped(shots, shots):
            warn(
                f"{dropped:,} of {len(shots):,} shots do not fit the model's context beside a long "
                "query, and are then dropped; fid, with its default windows, keeps more of them"
            )
        return super().fit(supports._replace(tokenize=lambda: shots), state)

    def count_cuts(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        limits = self.layout.query_input, self.layout.answer
        sizes = [(len(shot.input), len(shot.target)) for shot in shots]
        sizes += [(len(query.input), max(map(len, query.choices))) for query in queries]
        return sum(text > limits[0] or answer > limits[1] for text, answer in sizes)

    def count_dropped(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        assert isinstance(self.layout, CausalLayout)
        arranged, context = (
            Arrangement(self.method, self.layout, shots),
            self.layout.tokenizer.context,
        )
        passes = (arranged.passes(query, query.choices)[0] for query in queries)
        room = min((latest_start(one, context) for one in passes), default=context)
        laid = (lay_out_windows(arranged, number) for number in range(len(arranged.cached)))
        return sum(int((one.shot_ends > room).sum()) for one in laid)

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        return (
            {"windows": str(self.method.windows or "as few as fit")}
            if self.method.name == "fid"
            else {}
        )
