"""Registers our models with lm-evaluation-harness, under the name `fidicl`.

Importing this module does that. `python -m fidicl_jax.harness` is the harness's own command, with
this module imported. It needs the extra `harness`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import lm_eval.models  # noqa: F401  (or the registry, once it holds ours, would not load its own)
import numpy as np
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from fidicl_jax.data.examples import Example
from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.fusion.engine import Engine
from fidicl_jax.fusion.layout import Pass
from fidicl_jax.fusion.methods import ZERO_SHOT, get_method
from fidicl_jax.fusion.scorer import Fusion, FusionScorer
from fidicl_jax.learners import registry
from fidicl_jax.model import runtime
from fidicl_jax.model.causal_tokenizer import CausalTokenizer
from fidicl_jax.model.loading import DEFAULT_MODEL, open_model
from fidicl_jax.model.tokenizer import EOS

_T5_CONTEXT = 512  # tokens, as T5's config says
_TURNS = "\0turns"  # starts a context that holds its shots apart, as JSON

Shots = tuple[tuple[str, str], ...]  # each one's input and target
Answer = tuple[float, bool]  # a log-probability, and whether greedy decoding would give the text


@register_model("fidicl")
class FidiclLM(LM):
    """A context is read as plain text, as the harness's `hf` model reads it.

    With `--apply_chat_template`, the harness hands over each shot apart, and `fusion` is used.
    """

    def __init__(
        self,
        pretrained: str = DEFAULT_MODEL,
        fusion: str = "fid",
        dtype: str = "auto",
        layout: str | None = None,
        windows: int | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        """The harness passes the last three to every model. Our planner and JAX decide those."""
        super().__init__()
        self._method, loaded = get_method(fusion), open_model(pretrained, dtype)
        record = replace(loaded.record, layout=layout or loaded.record.layout, windows=windows)
        self._checkpoint = replace(loaded, record=replace(record, length_normalize=False))
        self._engine = registry.make_engine(self._checkpoint)
        if not loaded.is_causal:
            self._engine = Engine(loaded.model, counts_misses=True)

    @property
    def tokenizer_name(self) -> str:
        return "fidicl"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return _TURNS + json.dumps([(turn["role"], turn["content"]) for turn in chat_history])

    @runtime.compile_cache()
    def loglikelihood(self, requests: Sequence[Any]) -> list[Answer]:
        asked: dict[Shots | None, dict[str, dict[str, None]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        keys = [(*_parsed(request.args[0]), request.args[1]) for request in requests]
        for shots, query, choice in keys:
            asked[shots][query][choice] = None
        if len(asked) > len({key[1] for key in keys}) / 2 > 2:
            warn("most rows have shots of their own, so little is cached; use the sampler first_n")
        found: dict[tuple[Any, ...], Answer] = {}
        for shots, queries in asked.items():
            pairs = [(query, choice) for query in queries for choice in queries[query]]
            answers = self._plain(pairs) if shots is None else self._fused(shots, queries)
            found |= {(shots, *pair): one for pair, one in zip(pairs, answers, strict=True)}
        for request, key in zip(requests, keys, strict=True):
            self.cache_hook.add_partial("loglikelihood", request.args, found[key])
        return [found[key] for key in keys]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        raise InputError("the model fidicl scores given answers, and has no perplexity tasks")

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        raise InputError("the model fidicl scores given answers, and has no generation tasks")

    def _plain(self, pairs: Sequence[tuple[str, str]]) -> Iterator[Answer]:
        tokens = [self._tokens(*pair) for pair in pairs]
        choices: dict[tuple[int, ...], dict[tuple[int, ...], None]] = defaultdict(dict)
        for context, choice in tokens:
            choices[context][choice] = None
        passes = (Pass((np.array(ids, np.int32),), (*own,), (0, 0)) for ids, own in choices.items())
        found = {}
        for window in self._engine.planner.windows(passes, 1):
            encoded = self._engine.encode([pass_.segments for pass_ in window])
            for pass_, one in zip(window, self._engine.decode(window, encoded, None), strict=True):
                for choice, log_prob, misses in zip(
                    pass_.answers, one.log_probs, one.misses, strict=True
                ):
                    found[(*pass_.segments[0].tolist(),), choice] = float(log_prob), not misses
        return map(found.__getitem__, tokens)

    def _tokens(self, context: str, choice: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """As in the harness, spaces that end the context begin the choice, and its start is cut."""
        tokenizer, kept = self._checkpoint.tokenizer, context.rstrip()
        if isinstance(tokenizer, CausalTokenizer):
            ids = tokenizer.encode(kept)
            own = tokenizer.encode(context + choice)[len(ids) :]
            ids, room = (
                [*tokenizer.start, *ids] or [tokenizer.first],
                tokenizer.context + 1 - len(own),
            )
        else:
            ids, own, room = [*tokenizer.encode(kept), EOS], tokenizer.encode(choice), _T5_CONTEXT
        if not own or room < 1:
            raise InputError(f"the choice {quote(choice)} is empty, or longer than the context")
        return (*ids[-room:],), (*own,)

    def _fused(self, shots: Shots, queries: dict[str, dict[str, None]]) -> Iterator[Answer]:
        def example(text: str, target: str = "", choices: Sequence[str] = ()) -> Example:
            ids, first, *rest = (tuple(encode(one.strip())) for one in (text, target, *choices))
            ids = ids or (getattr(self._checkpoint.tokenizer, "first", EOS),)
            return Example(np.array(ids, np.int32), first, tuple(rest))

        encode, method = self._checkpoint.tokenizer.encode, self._method if shots else ZERO_SHOT
        learner = registry.fusion_learner(method, self._checkpoint, self._engine)
        assert isinstance(learner, Fusion)
        scorer: FusionScorer = learner([example(*shot) for shot in shots])
        examples = (example(query, choices=[*choices]) for query, choices in queries.items())
        for scores, outcomes in scorer.with_outcomes(examples):
            missed = np.any([outcome.misses for outcome in outcomes], 0)
            yield from zip(scores.tolist(), (~missed).tolist(), strict=True)


def _parsed(context: str) -> tuple[Shots | None, str]:
    """Returns the shots (None for plain text) and the query. An instruction starts each input."""
    if not context.startswith(_TURNS):
        return None, context
    turns, end = json.JSONDecoder().raw_decode(context, len(_TURNS))
    instruction = "".join(f"{text}\n" for role, text in turns if role == "system")
    turns = [(role, text) for role, text in turns if role != "system"]
    last = max(place for place, (role, _) in enumerate(turns) if role == "user")
    texts = [text for _, text in turns]
    shots = tuple((instruction + texts[at], texts[at + 1]) for at in range(0, last, 2))
    return shots, instruction + "\n".join(texts[last:]) + context[end:]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
