"""What training would compile and execute on accelerators, and what preparing an update costs.

No model runs. The real batcher cuts the paper's updates, from the mirror's P3 tasks, for each
accelerator's memory. With `--against`, another checkout's host time is measured in turn with ours.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.common import arguments
from fidicl_jax import load_config
from fidicl_jax.config.data import Data
from fidicl_jax.data.episodes import Sampler
from fidicl_jax.fusion.layout import Layout
from fidicl_jax.model import sharding
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.training import accelerators
from fidicl_jax.training.config import Episodes, Model, RunConfig
from fidicl_jax.training.feed import updates
from fidicl_jax.training.trainer import Trainer

RUNS = [("base", "h100-1"), ("base", "h100-8"), ("base", "v4-8"), ("xl", "v5e-32")]
FIRST = 1000  # of the updates that are counted; the shapes are fitted to earlier ones
ROUNDS, TIMED = 7, 100


def trainer_for(size: str, name: str, layout: Layout) -> Trainer:
    shape, accelerator = load_config(f"models/{size}.gin").model.shape, accelerators.find(name)
    mesh = sharding.make_mesh(jax.devices()[: accelerator.devices], accelerator.devices)
    run = RunConfig(Model(shape=shape), Episodes(loss_group=1))
    return Trainer(run, shape, layout, mesh, jnp.dtype("bfloat16"), int(accelerator.chip.memory))


def counts(trainer: Trainer, draw: Callable[[int], Any], count: int) -> str:
    from fidicl_jax.training.cost import Work  # which the other checkout may lack

    programs = len(trainer.choose_shapes(draw)) + 1
    episodes, shapes = [], []
    for update in map(trainer.pack, map(draw, range(FIRST, FIRST + count))):
        episodes += map(Work.needed, update.episodes)
        shapes += update.shapes
    assert set(shapes) <= set(trainer.batcher.shapes)
    needed, executed = Work.total(episodes), Work.total(map(Work.executed, shapes))
    return (
        f"{programs} programs, {len(shapes) / count:.2f} micro-batches an update; executed over "
        f"needed: {trainer.flops(executed) / trainer.flops(needed):.3f} FLOPs, "
        f"{executed.cross_logits / needed.cross_logits:.2f} cross-attention logits"
    )


def host_rounds(trainer: Trainer, sampler: Sampler) -> Generator[float, None, None]:
    """The training process's CPU seconds for each update: all of the loop but its programs."""
    step: Any = trainer.step
    step._compiled_accumulate = lambda *_: (True, {})
    step._compiled_apply = lambda *_: ({}, {}, True, {})
    step._grads = True
    with closing(updates(trainer, sampler, FIRST)) as feed:
        while True:
            began = time.process_time()
            for update in islice(feed, TIMED):
                trainer.needed_flops(update)
                step(step.abstract, update.batches, 0, 0, 0.0)
            yield (time.process_time() - began) / TIMED


def preparing_seconds(trainer: Trainer, draw: Callable[[int], Any]) -> float:
    """What an update costs the process that prepares it."""
    began = time.process_time()
    for step in range(FIRST, FIRST + TIMED):
        trainer.pack(draw(step))
    return (time.process_time() - began) / TIMED


def other_rounds(args: argparse.Namespace) -> Generator[float, None, None]:
    """Runs another checkout's copy of this benchmark, on its own package."""
    program = args.against / "benchmarks" / Path(__file__).name
    command = [sys.executable, program, "--serve", "--data-dir", str(args.data_dir)]
    with subprocess.Popen(
        [*command, *(["--store", args.store] if args.store else [])],
        env=os.environ | {"PYTHONPATH": str(args.against)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as other:
        while other.stdin and other.stdout:
            os.write(other.stdin.fileno(), b"\n")
            yield json.loads(other.stdout.readline())


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--store", help="default: in the cache")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--serve", action="store_true", help="time a round for each line read")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    tokenizer = load_tokenizer("google/flan-t5-small")
    data = Data(data_dir=str(args.data_dir), store=args.store)
    store = data.open_store(
        tokenizer, ["mirror_p3"], build=not (args.serve or args.store), skip_absent=False
    )
    sampler = Sampler(store, "mirror_p3", shots=16, queries=16, seed=42)
    make = partial(trainer_for, layout=Layout.named("paper", tokenizer))

    def draw(step: int) -> Any:
        return [sampler.episode(step, slot) for slot in range(Episodes.count)]

    trainer = make("base", "h100-8")
    if args.serve:
        for _, seconds in zip(sys.stdin, host_rounds(trainer, sampler), strict=False):
            print(json.dumps(seconds), flush=True)
        return
    for size, name in RUNS * (args.updates > 0):
        print(f"{size} on {name}: {counts(make(size, name), draw, args.updates)}", flush=True)
    trainer.choose_shapes(draw)
    times: defaultdict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        ours = stack.enter_context(closing(host_rounds(trainer, sampler)))
        theirs = args.against and stack.enter_context(closing(other_rounds(args)))
        for _ in range(ROUNDS):
            times["the training process"].append(next(ours))
            times["the preparing process"].append(preparing_seconds(trainer, draw))
            if theirs:
                times[f"the training process of {args.against}"].append(next(theirs))
    for name, seconds in times.items():
        print(f"An update of base on h100-8 costs {name} {1e3 * median(seconds):.1f} ms")


if __name__ == "__main__":
    main()
