"""A FiD training step against the same step in transformers, on a CPU and P3 episodes."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM

from benchmarks.common import arguments
from fidicl_jax.config.data import Data
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.fusion.batch import LaidOut
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import runtime, sharding
from fidicl_jax.model.loading import open_model
from fidicl_jax.training.config import Episodes, Model, RunConfig, Training
from fidicl_jax.training.feed import draw, updates
from fidicl_jax.training.params import params_of
from fidicl_jax.training.stepping import take_steps
from fidicl_jax.training.stopping import StopRequest
from fidicl_jax.training.trainer import Trainer


def torch_step(name: str) -> Callable[[LaidOut], None]:
    """Each shot is encoded once. Its states, without padding, are repeated for each query."""
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def padded(lines: list, fill: int = 0) -> torch.Tensor:
        return pad_sequence([torch.tensor(np.array(x, np.int64)) for x in lines], True, fill)

    def step(episode: LaidOut) -> None:
        shots, queries = padded(episode.groups[0]), padded([x for (x,) in episode.groups[1:]])
        memory = model.encoder(shots, shots != 0).last_hidden_state[shots != 0]
        own = model.encoder(queries, queries != 0).last_hidden_state
        states = torch.cat([memory.expand(len(own), -1, -1), own], 1)
        mask = torch.cat([torch.ones(len(own), len(memory), dtype=torch.bool), queries != 0], 1)
        labels = padded(episode.answers, -100)
        model(encoder_outputs=(states,), attention_mask=mask, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--store", help="default: in the cache")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    checkpoint = open_model(args.model, "float32")
    data = Data(data_dir=str(args.data_dir), store=args.store)
    store = data.open_store(checkpoint.tokenizer, ["mirror_p3"], build=True, skip_absent=False)
    sampler = Sampler(store, "mirror_p3", shots=16, queries=16, seed=0)
    training = Training(steps=args.steps, log_every=args.steps)
    run = RunConfig(Model(pretrained=args.model), Episodes(count=1), training=training)
    model, layout = checkpoint.model, Layout.named("paper", checkpoint.tokenizer)
    mesh, memory = sharding.make_mesh(jax.devices()[:1]), runtime.training_bytes()
    trainer = Trainer(run, model.config, layout, mesh, model.dtype, memory, cpu=True)
    state = trainer.step.start(params_of(model))

    def our_steps() -> list:
        nonlocal state
        steps = list(take_steps(trainer, state, updates(trainer, sampler, 0), 0, StopRequest()))
        state = steps[-1].state
        return [step.metrics for step in steps]

    trainer.choose_shapes(partial(draw, sampler, 1))
    episodes = [update.episodes[0] for update in updates(trainer, sampler, 0)]
    theirs = torch_step(args.model)

    def timed(work: Callable[[], list]) -> tuple[float, list]:
        began = time.perf_counter()
        result = work()
        return (time.perf_counter() - began) / args.steps, result

    print(f"first round, with compiling: {timed(our_steps)[0]:.1f} s a step")
    theirs(min(episodes, key=lambda episode: episode.tokens))
    seconds: dict[str, list[float]] = {"fidicl-jax": [], "transformers": []}
    for _ in range(args.rounds):
        ours, lines = timed(our_steps)
        seconds["fidicl-jax"].append(ours)
        seconds["transformers"].append(timed(lambda: list(map(theirs, episodes)))[0])
        print(
            {name: round(lines[-1][name], 4) for name in ("input_wait", "padding", "utilization")}
        )
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    print(f"{np.mean([episode.tokens for episode in episodes]):,.0f} tokens an episode")
    print(*(f"{name}: {value:.2f} s a step" for name, value in medians.items()), sep="\n")
    print(f"ratio: {medians['transformers'] / medians['fidicl-jax']:.2f}")


if __name__ == "__main__":
    main()
