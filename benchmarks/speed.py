"""16-shot FiD on RTE in float32: this package against the paper's recipe on PyTorch.

Each side runs in a process of its own, in turn. Rates leave out loading, compiling and encoding
the shots.
"""

import json
import re
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks import common

RECIPE_QUERIES = 32
RECIPE_BATCH = 32


def workload(mirror: Path) -> tuple[list[tuple[str, str]], list[str], list[str]]:
    """Shots, queries and choices under promptsource's `GPT-3 style` template."""
    import jinja2
    import yaml

    text = (mirror / "templates/super_glue/rte/templates.yaml").read_text()
    templates = yaml.safe_load(re.sub(r"!Template\w*", "", text))["templates"].values()
    entry = next(entry for entry in templates if entry["name"] == "GPT-3 style")
    choices = [choice.strip() for choice in entry["answer_choices"].split("|||")]
    template = jinja2.Template(entry["jinja"].split("|||")[0])
    shots = common.read_rows(mirror / "fewshot/super_glue_rte/0.jsonl")
    queries = common.read_rows(mirror / "raw/super_glue/rte/validation.jsonl")
    return (
        [(template.render(row), choices[row["label"]]) for row in shots],
        [template.render(row) for row in queries],
        choices,
    )


def ours(model: str, mirror: Path) -> tuple[float, list]:
    from fidicl_jax.predict.predictor import Predictor
    from fidicl_jax.predict.prompt import Prompt
    from fidicl_jax.predict.settings import Settings, open_model
    from fidicl_jax.predict.task import Item, Task

    shots, queries, choices = workload(mirror)
    task = Task.build([Item("", {"text": x}, y) for x, y in shots], choices, source="RTE")
    settings = Settings(fusion="fid", layout="paper")
    predictor = Predictor.fit(open_model(model, "float32"), task, Prompt("{{ text }}"), settings)
    items = [Item("", {"text": query}) for query in queries]
    list(predictor.predict(items))
    start = time.perf_counter()
    scores = [prediction.scores.tolist() for prediction in predictor.predict(items)]
    return len(items) / (time.perf_counter() - start), scores


def recipe(model: str, mirror: Path) -> tuple[float, list]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from tests.oracle import EOS, IN, MARK, OUT, Oracle

    def pad(rows: list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    torch.set_grad_enabled(False)
    shots, queries, choices = workload(mirror)
    oracle = Oracle(model)
    t5, ids = oracle.model, oracle.ids
    # Without the shots' padding, which is the faster reading of the recipe.
    cached = oracle.encode(*(IN + ids(x)[:256] + OUT + ids(y)[:63] + EOS for x, y in shots))
    rows = [(MARK + ids(x)[:256], ids(c) + EOS) for x in queries[:RECIPE_QUERIES] for c in choices]

    def score(batch: list[tuple[list[int], list[int]]]) -> torch.Tensor:
        inputs, labels = pad([x for x, _ in batch]), pad([y for _, y in batch])
        states = t5.encoder(inputs, attention_mask=inputs != 0).last_hidden_state
        memory = torch.cat([cached.expand(len(batch), -1, -1), states], 1)
        mask = torch.cat([torch.ones(len(batch), cached.shape[1], dtype=bool), inputs != 0], 1)
        out = t5(encoder_outputs=(memory,), attention_mask=mask, labels=labels, use_cache=False)
        return (
            out.logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0] * (labels != 0)
        ).sum(1)

    score(rows[:2])
    start = time.perf_counter()
    scores = [score(rows[i : i + RECIPE_BATCH]) for i in range(0, len(rows), RECIPE_BATCH)]
    rate = RECIPE_QUERIES / (time.perf_counter() - start)
    return rate, torch.cat(scores).reshape(-1, len(choices)).tolist()


def main() -> None:
    sides = {"ours": ours, "recipe": recipe}
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=sides, help="time one side, and print JSON")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(sides[args.side](args.model, args.data_dir)))
        return
    rates, scores = {side: [] for side in sides}, {}
    for side in list(sides) * args.rounds:
        flags = ["--side", side, "--model", args.model, "--data-dir", args.data_dir]
        output, peak = common.run_python("-m", "benchmarks.speed", *flags)
        rate, scores[side] = json.loads(output)
        rates[side].append(rate)
        print(f"{side}: {rate:.2f} queries a second, peak memory {peak:.2f} GB", flush=True)
    ratio = statistics.median(rates["ours"]) / statistics.median(rates["recipe"])
    gap = np.abs(np.array(scores["ours"][:RECIPE_QUERIES]) - scores["recipe"]).max()
    print(f"Ratio of medians: {ratio:.1f}. Largest difference between scores: {gap:.1e}.")


if __name__ == "__main__":
    main()
