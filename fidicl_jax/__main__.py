"""The `fidicl` command, as a process of its own."""

import os
import sys

_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"


def start() -> int:
    # A CPU allocates a program's scratch memory anew for each batch, and faults in every page.
    # glibc can ask for huge pages instead, but reads that setting only as a process begins.
    tunables = os.environ.get(_TUNABLES, "")
    if sys.platform == "linux" and _HUGE_PAGES not in tunables:
        os.environ[_TUNABLES] = f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    from fidicl_jax.cli.main import main

    return main()


if __name__ == "__main__":
    sys.exit(start())
