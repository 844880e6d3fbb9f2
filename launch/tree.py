"""The user's working tree, as a pod's workers get it."""

import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fidicl_jax.atomic import replacing
from fidicl_jax.errors import InputError
from fidicl_jax.launch import shell

_NEEDED = {Path("constraints.txt"), Path("launch/install.sh"), Path("launch/job.py")}


@dataclass(frozen=True)
class Tree:
    root: Path
    files: frozenset[Path]

    @classmethod
    def here(cls) -> "Tree":
        """Tracked files as they now are, and the untracked ones that git does not ignore."""
        wrong = "a pod gets a copy of the working tree, so run this in a git clone of fidicl-jax"
        try:
            root = Path(shell.run(["git", "rev-parse", "--show-toplevel"]).removesuffix("\n"))
        except shell.ToolError as error:
            raise InputError(f"{wrong} ({error})") from None
        listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = shell.run(["git", "-C", str(root), *listing]).split("\0")[:-1]
        files = frozenset(Path(name) for name in names if os.path.lexists(root / name))
        if not files >= _NEEDED:
            raise InputError(f"{wrong}, not in {root}")
        return cls(root, files)

    @property
    def current(self) -> Path:
        return Path.cwd().relative_to(self.root)

    def check_holds(self, values: Iterable[str]) -> None:
        """Refuses a path that exists here but would not on a worker."""
        held = {self.root / part for file in self.files for part in (file, *file.parents)}
        for value in values:
            is_path = ("/" in value or "." in value) and os.path.lexists(value)
            if is_path and (Path(value).is_absolute() or Path(value).resolve() not in held):
                raise InputError(
                    f"the workers would not have {value}; put it in a bucket, or in the working "
                    "tree where git does not ignore it, and give its relative path"
                )

    def pack(self, archive: Path) -> None:
        with replacing(archive) as temporary, tarfile.open(temporary, "w:gz") as tar:
            for file in sorted(self.files):
                tar.add(self.root / file, str(file), recursive=False)
            tar.add(Path.cwd(), str(self.current), recursive=False)  # it may hold no file
