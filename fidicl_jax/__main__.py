"""The `fidicl` command, as a process of its own."""

import os
import sys

from fidicl_jax.io import program

# The commands that run a model in this process. A study's workers do that for it.
_COMPUTING = {"demo", "predict", "train", "evaluate", "crossfit", "experts", "heads", "bench"}


def start() -> int:
    """Runs the command, after restarting Python with huge pages if it will compute on a CPU."""
    words = sys.argv[1:]
    computes = words and words[0] in _COMPUTING and not {"-h", "--help", "--dry-run"} & {*words}
    if computes and (variables := program.huge_pages()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
    from fidicl_jax.cli.main import main

    return main()


if __name__ == "__main__":
    sys.exit(start())
