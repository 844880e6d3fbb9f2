"""What a pod's workers get: fidicl-jax's source, and the user's working tree."""

import io
import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import fidicl_jax
from fidicl_jax.errors import InputError
from fidicl_jax.io.atomic import replacing
from fidicl_jax.launch import shell

_CLONE_FILES = {Path("constraints.txt"), Path("launch/install.sh"), Path("launch/job.py")}
_TOP_LEVEL = ("gin", "launch", "tasks")  # in a clone, these lie beside the package
_PROJECT_FILES = ("pyproject.toml", "constraints.txt", "README.md", "LICENSE")  # a wheel has them
_PROJECT = Path("project")  # where a repository that is not ours lies, within our source


@dataclass(frozen=True)
class Tree:
    """The files of the user's git repository, by their paths relative to `root`."""

    root: Path
    files: frozenset[Path]

    @classmethod
    def here(cls) -> "Tree":
        """Lists the current repository's files, tracked or not, except those that git ignores."""
        try:
            root = Path(shell.run(["git", "rev-parse", "--show-toplevel"]).removesuffix("\n"))
        except shell.ToolError as error:
            raise InputError(
                "a pod gets a copy of the working tree, so run this in a git repository; "
                f"`git init` makes one ({error})"
            ) from None
        listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = shell.run(["git", "-C", str(root), *listing]).split("\0")[:-1]
        return cls(root, frozenset(Path(name) for name in names if os.path.lexists(root / name)))

    @property
    def directory(self) -> Path:
        """The current folder's path within the archive."""
        return self._top / Path.cwd().relative_to(self.root)

    @property
    def _top(self) -> Path:
        return Path() if self.files >= _CLONE_FILES else _PROJECT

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
        """Writes the files as a .tar.gz, with fidicl-jax too unless they are a clone of it."""
        with replacing(archive) as temporary, tarfile.open(temporary, "w:gz") as tar:
            if self._top == _PROJECT:
                _add_installed(tar)
            for file in sorted(self.files):
                tar.add(self.root / file, str(self._top / file), recursive=False)
            tar.add(Path.cwd(), str(self.directory), recursive=False)  # it may hold no file


def _add_installed(tar: tarfile.TarFile) -> None:
    """Adds the installed fidicl-jax, which has checked the command, laid out as in a clone."""
    package = Path(fidicl_jax.__file__).parent.resolve()
    top = Path(__file__).parent.resolve().parent  # a clone, or in a wheel the package itself
    files = {}
    for name in _PROJECT_FILES:
        carried = metadata.distribution("fidicl-jax").read_text(f"extra_metadata/{name}") or ""
        files[name] = carried.encode() if top == package else (top / name).read_bytes()
    for folder in (package, *(top / name for name in _TOP_LEVEL)):
        for path in folder.rglob("*"):
            inside = path.relative_to(folder)
            if path.is_file() and path.suffix != ".pyc" and inside.parts[0] not in _TOP_LEVEL:
                # Read, not added: an installer may have made the files links into its cache.
                files[f"{folder.name}/{inside}"] = path.read_bytes()
    for name, content in sorted(files.items()):
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
