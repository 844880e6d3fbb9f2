"""Cached concat with GPT-2 on RTE, beside transformers with no cache and with a prefix cache.

There are as many shots as fit beside the longest query. Both choices are one token, so the peers
need only one row a query, and the logits of its last position.
"""

import copy
import time
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common, rte
from fidicl_jax.model import runtime
from fidicl_jax.model.loading import open_model

MODEL, QUERIES, ROUNDS = "openai-community/gpt2", 64, 3
BATCH, UNCACHED_SHARE = 8, 8  # the peer with no cache is timed on every eighth query by length


def main() -> None:
    data = rte.load(common.arguments(__doc__).parse_args().data_dir)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    queries = sorted(
        (q.strip() for q in data.queries[:QUERIES]), key=lambda q: len(tokenizer.encode(q))
    )
    room = model.config.n_positions - len(tokenizer.encode(queries[-1]))
    prefix, shots = [tokenizer.bos_token_id], []
    for text, label in data.shots:
        ids = tokenizer.encode(f"{text.strip()} {label}") + 2 * tokenizer.encode("\n")
        if len(prefix) + len(ids) > room:
            break
        prefix, shots = prefix + ids, [*shots, (text.strip(), label)]
    choices = [token for choice in data.choices for token in tokenizer.encode(f" {choice}")]
    assert len(choices) == len(data.choices)

    @torch.inference_mode()
    def theirs(texts: list[str], cache: object = None) -> np.ndarray:
        found, size = [], BATCH if cache else 1
        for start in range(0, len(texts), size):
            rows = [
                [*(() if cache else prefix), *tokenizer.encode(t)]
                for t in texts[start : start + size]
            ]
            ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True)
            if own := copy.deepcopy(cache):
                own.batch_repeat_interleave(len(rows))
            states = model.transformer(ids, past_key_values=own, use_cache=bool(own))[0]
            last = states[range(len(rows)), [len(row) - 1 for row in rows]]
            found.append(model.lm_head(last).log_softmax(-1)[:, choices])
        return torch.cat(found).numpy()

    with torch.inference_mode():
        cache = model.transformer(torch.tensor([prefix]), use_cache=True).past_key_values
    ours = rte.predictor(
        open_model(MODEL, "float32"), data._replace(shots=shots), "concat", "space"
    )
    few = queries[UNCACHED_SHARE // 2 :: UNCACHED_SHARE]
    entries = {
        "fidicl-jax": (lambda: rte.scores(ours, queries)),
        "transformers, prefix cache": (lambda: theirs(queries, cache)),
        "transformers, no cache": (lambda: theirs(few)),
    }
    rte.scores(ours, queries)
    rates, scores = {name: [] for name in entries}, {}
    for _ in range(ROUNDS):
        for name, run in entries.items():
            began, scores[name] = time.perf_counter(), run()
            rates[name].append(len(scores[name]) / (time.perf_counter() - began))
    error = np.abs(scores["fidicl-jax"] - scores["transformers, prefix cache"]).max()
    print(f"{len(shots)} shots of {len(prefix)} tokens. Scores differ by {error:.0e}.")
    for name, found in rates.items():
        ratio = median(np.divide(rates["fidicl-jax"], found))
        print(f"{name}: {median(found):.2f} queries a second; ours is {ratio:.2f} times that")


if __name__ == "__main__":
    with runtime.compile_cache():
        main()
