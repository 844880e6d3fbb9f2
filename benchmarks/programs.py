"""The programs that evaluating with FiD compiles on several devices, and what padding costs.

No model runs. The planner is given the devices' memory and the protocol's real queries and shots,
and the shapes of its batches are counted. A test holds that count equal to XLA's own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import jax

from benchmarks.common import arguments
from fidicl_jax.bench.cost import decoder_flops, encoder_flops, passes_flops
from fidicl_jax.config.data import Data
from fidicl_jax.data.examples import Example, Ids
from fidicl_jax.evaluation.protocol import Protocol
from fidicl_jax.evaluation.runner import CellPlan
from fidicl_jax.evaluation.task_data import TaskData
from fidicl_jax.fusion.layout import Arrangement, Layout, Pass
from fidicl_jax.fusion.methods import METHODS
from fidicl_jax.fusion.packing import Packer
from fidicl_jax.fusion.planner import FewShapesPlanner, Planner
from fidicl_jax.model import attention, sharding
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.model.config import T5Config
from fidicl_jax.training import accelerators

BASE = T5Config(
    vocab_size=32128,
    d_model=768,
    d_ff=2048,
    num_heads=12,
    head_size=64,
    encoder_layers=12,
    decoder_layers=12,
)
DEVICES = ("cpu-4", "cpu-8", "h100-1", "h100-8", "v4-8")
FEW = ("copa", "rte")


class Template(NamedTuple):
    """One template of a task: its queries, and each seed's shots."""

    passes: Sequence[Pass]
    seeds: Sequence[Sequence[Ids]]

    @classmethod
    def of(
        cls, layout: Layout, queries: Sequence[Example], seeds: Sequence[Sequence[Example]]
    ) -> "Template":
        laid = [Arrangement(METHODS["fid"], layout, shots) for shots in seeds]
        passes = [one for query in queries for one in laid[0].passes(query, query.choices)]
        return cls(passes, [one.cached[0] for one in laid])


@dataclass
class Tally:
    """Follows what `Runner` asks of an `Engine` whose planner has a fixed pool."""

    planner: Planner
    programs: set[tuple[Any, ...]] = field(default_factory=set)
    needed: Counter[str] = field(default_factory=Counter)
    executed: Counter[str] = field(default_factory=Counter)

    def add(self, template: Template) -> None:
        planner, memories = self.planner, Counter[int]()
        for shots in template.seeds:
            pool, (tokens,) = self._encode([shots])
            memories[size := planner.memory_tokens(len(tokens))] += 1
            self.programs.add(("project", pool, size))
        for passes in planner.windows(template.passes, 1):
            pool, own = self._encode([one.segments for one in passes])
            for size, times in memories.items():
                for batch in planner.decoder_batches(passes, own, size):
                    (count, width), nodes = batch.queries.tokens.shape, batch.queries.nodes.id
                    self.programs.add(("decode", pool, size, width, nodes.shape))
                    self.needed["nodes"] += times * sum(trie.size for trie in batch.tries)
                    each = nodes.shape[1]
                    flops = decoder_flops(planner.config, each, width, each * (each + size))
                    self.executed.update(nodes=times * nodes.size, flops=times * count * flops)

    def _encode(self, groups: Sequence[Sequence[Ids]]) -> tuple[int, list[Ids]]:
        packer = Packer([segment for group in groups for segment in group])
        self.needed["tokens"] += packer.waiting_tokens
        shapes = [rows.ids.shape for rows in self.planner.encoder_batches(packer)]
        pool = self.planner.pool_tokens(packer.packed_tokens)
        self.programs.add(("pool", pool))
        for count, length in shapes:
            self.programs |= {("encode", count, length), ("store", pool, count, length)}
            flops = count * encoder_flops(self.planner.config, length)
            self.executed.update(tokens=count * length, flops=flops)
        return pool, packer.tokens(groups)


def needed_flops(config: T5Config, template: Template) -> int:
    """Each query is encoded once, and decoded against each seed's shots."""
    shots = [len(shot) for seed in template.seeds for shot in seed]
    memories = [sum(map(len, seed)) for seed in template.seeds]
    return sum(encoder_flops(config, size) for size in shots) + passes_flops(
        config, template.passes, memories
    )


def planner_for(name: str, config: T5Config) -> tuple[str, Planner]:
    kind, _, count = name.partition("-")
    if kind == "cpu":
        return kind, Planner.for_mesh(config, sharding.make_mesh(jax.devices()[: int(count)]))
    one = accelerators.find(name)
    memory = int(one.chip.memory)
    return one.platform, FewShapesPlanner.for_accelerators(config, one.devices, memory)


def _templates(plan: CellPlan, layout: Layout) -> Iterator[tuple[str, Template]]:
    for task, cells in groupby(plan.cells, lambda pair: pair[0]):
        data = TaskData(plan.store, task)
        seeds = [plan.supports(data, cell) or [] for _, cell in cells]
        yield task.dataset, Template.of(layout, data.queries(None)[0], seeds)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--store", help="default: in the cache")
    parser.add_argument("--no-build", dest="build", action="store_false")
    parser.add_argument("--devices", nargs="+", default=DEVICES, help="cpu-N, or as in fidicl plan")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    tokenizer, protocol = load_tokenizer("google/flan-t5-base"), Protocol(skip_absent=True)
    data = Data(data_dir=str(args.data_dir), store=args.store)
    store = data.open_store(tokenizer, protocol.task_names, build=args.build, skip_absent=True)
    templates = list(
        _templates(CellPlan(store, protocol, ["fid"]), Layout.named("paper", tokenizer))
    )
    templates.sort(key=lambda pair: pair[0] not in FEW)
    few = sum(task in FEW for task, _ in templates)
    parts = {
        "COPA and RTE": templates[:few],
        f"all {len({task for task, _ in templates})} tasks": templates[few:],
    }
    flops = {
        title: sum(needed_flops(BASE, one) for _, one in part) for title, part in parts.items()
    }
    print("Base, 16 shots, all templates, five seeds. Ratios are executed over needed.")
    print(f"{'':<24}{'programs':>9}{'encoder tokens':>16}{'decoder nodes':>15}{'FLOPs':>7}")
    for name in args.devices:
        platform, planner = planner_for(name, BASE)
        tally = Tally(planner)
        for title, part in parts.items():
            with attention.planned_for(platform):
                for _, template in part:
                    tally.add(template)
            tally.needed["flops"] += flops[title]
            ratio = {kind: tally.executed[kind] / tally.needed[kind] for kind in tally.needed}
            print(
                f"{name:<10}{title:<14}{len(tally.programs):>9}{ratio['tokens']:>16.2f}"
                f"{ratio['nodes']:>15.2f}{ratio['flops']:>7.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
