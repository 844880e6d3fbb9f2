"""Runs a command for a study, and dies with it: an orphan would keep its work folder locked."""

import os
import sys
import threading

from fidicl_jax.cli.main import main


def _follow_parent() -> None:
    os.read(0, 1)  # nothing is sent, so this returns when the study's end of the pipe closes
    os._exit(137)  # as after SIGKILL, which Windows lacks


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    sys.exit(main())
