"""The fusion methods as learners. `fusion/scorer.py` does their scoring."""

from collections.abc import Sequence
from dataclasses import dataclass

from fidicl_jax.data.examples import Example
from fidicl_jax.fusion import steady
from fidicl_jax.fusion.methods import ZERO_SHOT, identity_of
from fidicl_jax.fusion.scorer import Fusion, FusionScorer, own_params
from fidicl_jax.io.code_hash import code_hash
from fidicl_jax.io.identity import method_input
from fidicl_jax.learners.base import Fitted, FittedScorer, Learner, State, SupportSet
from fidicl_jax.model.checkpoint import Checkpoint


@dataclass(frozen=True)
class FittedFusion(FittedScorer):
    """It has no state to save: the support cache is large, and quick to rebuild from the shots."""

    scorer: FusionScorer

    def warmup(self, longest: Example) -> None:
        passes = self.scorer.arrangement.passes(longest, longest.choices)
        steady.warm(self.scorer.fusion.engine, passes, self.scorer.memories)


class FusionLearner(Fusion, Learner):
    """Shows the shots to the model in context, by one fusion method. No weight changes."""

    learns_from_scores, can_generate = False, True

    def fit(self, supports: SupportSet, state: State) -> Fitted:
        shots = [] if self.method is ZERO_SHOT else supports.tokenize()
        self.method.check(self.engine.model.config.d_model, len(shots))
        return FittedFusion(self(shots))

    def count_cuts(self, shots: Sequence[Example], queries: Sequence[Example]) -> int:
        most_input, most_target = self.layout.shot_input, self.layout.shot_target
        cuts = sum(len(s.input) > most_input or len(s.target) >= most_target for s in shots)
        return cuts + super().count_cuts([], queries)

    def identity(self, checkpoint: Checkpoint) -> dict[str, str]:
        """A built-in method with the checkpoint's own parameters needs no entry."""
        method, code = self.method, identity_of(self.method)
        params = self.params or method.initial(checkpoint.model.config.d_model)
        found = code_hash(code, sorted(params.items()))
        if not code and found == code_hash(code, sorted(own_params(checkpoint, method).items())):
            return {}
        return {method_input(method.name): found}
