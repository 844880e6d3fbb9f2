"""What the package's own processes share: how they start, and how they end.

Only entry points call these functions: the `fidicl` command, and a study's workers.
"""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable

from fidicl_jax.errors import InputError, Stopped

# The environment variables that a launcher sets for its command.
PLATFORM = "FIDICL_PLATFORM"  # gpu or tpu: a command that finds no such device stops
PROGRESS = "FIDICL_PROGRESS"  # a file that the command creates once it has done work that lasts

_BROKEN_PIPE = 141  # as after SIGPIPE, which Windows lacks


class _Terminated(BaseException):
    """Like Ctrl-C, SIGTERM unwinds the stack, which removes half-written files."""


def huge_pages() -> dict[str, str]:
    """Returns the environment variables that would speed up a new process, if there are any.

    On a CPU, XLA allocates scratch memory anew for each batch, and faults in every page of it.
    glibc can ask for huge pages instead, but reads that setting only as a process begins.
    """
    name, tunables = "glibc.malloc.hugetlb", os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform != "linux" or name in tunables or os.environ.get(PLATFORM) in ("gpu", "tpu"):
        return {}
    return {"GLIBC_TUNABLES": f"{tunables}:{name}=1".lstrip(":")}


def run(work: Callable[[], object], say: Callable[[str, str], None]) -> int:
    """Calls `work`, and returns an exit status. `say` prints a message in a colour.

    Raises:
        SystemExit: the work was asked to stop, and so a program that called it should stop too.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if on_main_thread else None
    # After a failed save, which is raised once, each of Orbax's threads would print a traceback.
    show = sys.unraisablehook
    sys.unraisablehook = lambda lost: "loop is closed" in str(lost.exc_value) or show(lost)
    try:
        work()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (InputError, OSError) as error:
        say(f"error: {error}", "red")
        return _abort_if_distributed(1)
    except KeyboardInterrupt:
        say("interrupted", "")
        return _abort_if_distributed(128 + signal.SIGINT)
    except Stopped as stopped:  # all hosts stop at the same step, so none is left waiting
        say(str(stopped), "")
        sys.exit(128 + stopped.signal_number)
    except _Terminated:
        sys.exit(_abort_if_distributed(128 + signal.SIGTERM))
    except Exception:
        _abort_if_distributed(1, traceback.format_exc())
        raise
    finally:
        gc.collect()
        sys.unraisablehook = show
        if on_main_thread:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
    return 0


def _terminate(*_: object) -> None:
    raise _Terminated


def _abort_if_distributed(status: int, message: str = "") -> int:
    """A normal exit would wait minutes for the other hosts, while they wait for this one."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        print(message, end="", file=sys.stderr, flush=True)
        os._exit(status)
    return status
