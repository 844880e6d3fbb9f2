"""`fidicl serve`: its time to start, its rate beside bulk prediction, and a long run."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import psutil

from benchmarks import common
from benchmarks.accuracy import sets
from fidicl_jax import FewShotClassifier

CLIENTS, ROUNDS = 16, 3
BAD = (b'{"texts": [', b'{"rows": [{"body": "a"}]}', json.dumps({"texts": ["a"] * 300}).encode())


@contextmanager
def serving(path: Path) -> Iterator[tuple[int, psutil.Process]]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "fidicl_jax", "serve", "--classifier", path, "--port", "0"]
    env = os.environ | {"FIDICL_CACHE_DIR": str(path.with_name("cache"))}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            found = (re.search(r"Ready at \S+:(\d+)", line) for line in server.stderr or ())
            port = int(next(filter(None, found))[1])
            print(f"Ready after {time.perf_counter() - began:.0f} s", flush=True)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(port: int, bodies: list[bytes], clients: int = CLIENTS) -> list[tuple[int, dict]]:
    """Each client sends its next body once it has the last one's answer."""
    waiting, answers = iter(enumerate(bodies)), {}

    def client(_: int) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for number, body in waiting:
                connection.request("POST", "/predict", body)
                response = connection.getresponse()
                answers[number] = response.status, json.load(response)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return [answers[number] for number in range(len(bodies))]


def main() -> None:
    parser = common.arguments(__doc__)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--set", default="subj", choices=sets.SOURCES)
    parser.add_argument("--rows", type=int, default=192, help="of a timed round")
    parser.add_argument("--requests", type=int, default=0, help="of the long run (default: none)")
    args = parser.parse_args()
    drawn = sets.draw(args.data_dir, args.set, "real", 8, 0)
    texts = [text for text, _ in sets.rows(args.data_dir, args.set, "train")][: args.rows]
    bodies = [json.dumps({"texts": [text]}).encode() for text in texts]
    classifier = FewShotClassifier(args.model).fit(drawn.texts, drawn.labels)
    expected = classifier.decide(texts)
    with tempfile.TemporaryDirectory() as scratch:
        classifier.save(path := Path(scratch, "classifier.safetensors"))
        with serving(path):  # the first start, which fills the cache of programs
            pass
        with serving(path) as (port, process):
            rates = []
            for _ in range(ROUNDS):
                began = time.perf_counter()
                classifier.predict(texts)
                between = time.perf_counter()
                found = [body["predictions"][0] for _, body in ask(port, bodies)]
                rates.append(
                    (len(texts) / (between - began), len(texts) / (time.perf_counter() - between))
                )
            pairs = list(zip(found, expected, strict=True))
            error = max(abs(a["confidence"] - b["confidence"]) for a, b in pairs)
            print(
                "Rows a second: in bulk {:.1f}, served {:.1f}.".format(
                    *map(median, zip(*rates, strict=True))
                ),
                f"Ratio {median(served / bulk for bulk, served in rates):.2f}.",
                f"Labels that differ: {sum(a['label'] != b['label'] for a, b in pairs)};",
                f"confidence by {error:.0e}.",
            )
            began = time.perf_counter()
            ask(port, bodies[:16], clients=1)
            print(f"A lone request takes {1000 * (time.perf_counter() - began) / 16:.0f} ms.")
            for part in range(10 if args.requests else 0):
                if part in (2, 6):
                    classifier.partial_fit(
                        [f"Another shot, number {part}."], drawn.labels[:1]
                    ).save(path)
                count = args.requests // 10
                mixed = [bodies[n % len(bodies)] if n % 20 else BAD[n % 3] for n in range(count)]
                statuses = Counter(status for status, _ in ask(port, mixed))
                print(f"{dict(statuses)}, {process.memory_info().rss / 1e6:.0f} MB", flush=True)
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/metrics")
                metrics = connection.getresponse().read().decode()
            print(
                *re.findall(
                    r"^fidicl_(?:loads_total|batch_rows_sum|batch_rows_count).*", metrics, re.M
                ),
                sep="\n",
            )


if __name__ == "__main__":
    main()
