"""What the benchmarks share: the data mirror, and child processes with their peak memory."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    mirror = os.environ.get("FIDICL_DATA_DIR")
    parser.add_argument("--data-dir", type=Path, default=mirror, required=not mirror)
    return parser


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_python(*args: object) -> tuple[str, float]:
    """A child's standard output, and its peak resident memory in GB."""
    child = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {args}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
