"""A start trusts a built store without the registries, and never a stale one."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import seqio

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.cli.main import main
from fidicl_jax.config.data import Data, Task
from fidicl_jax.data import provenance, store, transfer
from fidicl_jax.io import module_inputs, modules
from tests import stores
from tests.tasks.mock_hub import P3, p3_rows

ROOT = Path(__file__).parents[2]
TASK, OTHER = "glue_mrpc_equivalent", "glue_mrpc_paraphrase"
MODULE = """
from pathlib import Path
from fidicl_jax.tasks import add_task
from my_words import START
add_task("mine", template=START + Path("template.txt").read_text(), train="rows.csv")
"""


@pytest.fixture(autouse=True)
def workspace(checkpoint, hub, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(module_inputs, "_stamps", {})
    hub.upload(P3, TASK, OTHER, train=p3_rows(9))
    Path("rows.csv").write_text("text,label\nsoup,good\n")
    yield
    seqio.TaskRegistry.remove("mine")
    sys.modules.pop("my_words", None)
    modules._load.cache_clear()


@pytest.fixture
def build(checkpoint):
    return lambda data, *names: data.build_store(checkpoint.tokenizer, names, skip_absent=True)


@pytest.fixture
def builds(checkpoint, monkeypatch):
    """Whether a new process would turn to the registries."""

    def start(data, *names, skip_absent=False):
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "fidicl_jax.tasks")
            patch.setattr(Data, "build_store", lambda *_, **__: None)
            options = {"build": True, "skip_absent": skip_absent}
            return data.open_store(checkpoint.tokenizer, names, **options) is None

    return start


def edit(path, old, new):
    """Keeps the size and the time, as `cp -p` may."""
    before = Path(path).stat()
    Path(path).write_text(Path(path).read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("where", "may_build"), [("memory://store", True), (None, False)])
def test_a_revision_that_cannot_be_applied_is_named(checkpoint, monkeypatch, where, may_build):
    monkeypatch.setattr(transfer, "fetch", lambda *_: None)
    data = Data(store=where, revisions={P3: "v2"})
    with pytest.warns(FidiclWarning, match=f"{P3} is neither applied nor checked"):
        data.open_store(checkpoint.tokenizer, [TASK], build=may_build, skip_absent=False)


def test_train_starts_with_no_request_and_no_tensorflow(hub, build, tiny_folder):
    build(Data(), TASK)
    hub.requests.clear()
    code = (
        "import sys; from fidicl_jax.cli import main, train\n"
        "train.Run = lambda _, __, sampler, *rest: lambda *_: print(sampler.tasks[0].name)\n"
        "main.main(sys.argv[1:])\n"
        "print(sys.modules.keys() & {'tensorflow', 'seqio', 'datasets', 'tasksource'})"
    )
    words = ["train", "--gin_file", "runs/smoke.gin", "--workdir", "work"]
    words += [f"--gin.Model.pretrained='{tiny_folder}'", "--gin.Validation.tasks=[]"]
    words += [f"--gin.Episodes.mixtures={ {TASK: 1} }"]
    done = subprocess.run(
        [sys.executable, "-c", code, *words],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [TASK, "set()"], done.stderr
    assert main([*words, "--no-build", "--store", "empty"]) == 1
    assert not hub.requests and not Path("empty").exists()


def test_settings_commits_and_other_builds_are_noticed(hub, build, builds, checkpoint):
    data = Data(store="store")
    assert builds(data, TASK)
    build(data, TASK)
    assert not builds(data, TASK) and builds(data, TASK, OTHER)
    assert builds(replace(data, max_rows=2), TASK)
    assert builds(replace(data, revisions={P3: "v2"}), TASK)

    hub.upload(P3, TASK, OTHER, train=p3_rows(3))
    assert not builds(data, TASK)
    data.build_store(checkpoint.tokenizer, [OTHER], skip_absent=False, refresh=True)
    assert builds(data, TASK)

    build(data, "p3_train")
    assert not builds(data, "p3_train", TASK, skip_absent=True) and builds(data, "p3_train")
    built = build(replace(data, max_rows=2), TASK)
    assert builds(data, "p3_train", skip_absent=True) and not builds(data, OTHER)
    built.tokens(built.task(OTHER).splits["train"].key).write_bytes(b"cut")
    assert builds(data, OTHER)


def test_a_change_to_the_rendering_code_is_noticed(build, builds, monkeypatch):
    build(Data(), TASK)
    for part in ("tasks", "data/paper"):
        shutil.copytree(provenance._PACKAGE / part, Path("package", part))
    monkeypatch.setattr(provenance, "_PACKAGE", Path("package"))
    assert not builds(Data(), TASK)
    edit("package/tasks/build.py", "RENDERING = ", "RENDERING = 1 + ")
    assert builds(Data(), TASK)


def test_a_change_to_the_mirror_is_noticed(data_dir, build, builds):
    shutil.copytree(data_dir / "bigbench/novel_concepts", "mirror/bigbench/novel_concepts")
    build(data := Data(store="store", data_dir="mirror"), "novel_concepts")
    assert not builds(data, "novel_concepts")
    edit("mirror/bigbench/novel_concepts/task.json", "What", "When")
    assert builds(data, "novel_concepts")


def test_a_change_to_a_gin_task_is_noticed(build, builds):
    task = Task(name="mine", template="{{ text }} ||| {{ label }}", train="rows.csv")
    build(data := Data(own_tasks=[task]), "mine")
    assert not builds(data, "mine")
    assert builds(Data(own_tasks=[replace(task, choices=["good", "bad"])]), "mine")
    edit("rows.csv", "soup", "stew")
    assert builds(data, "mine")


@pytest.fixture
def module():
    Path("my_tasks.py").write_text(MODULE)
    Path("my_words.py").write_text("START = 'Review: '")
    Path("template.txt").write_text("{{ text }} ||| {{ label }}")
    return Data(modules=["my_tasks.py"])


@pytest.mark.parametrize("file", ["my_tasks.py", "my_words.py", "template.txt", "rows.csv"])
def test_a_change_to_what_a_module_reads_is_noticed(module, build, builds, file):
    build(module, "mine")
    assert not builds(module, "mine")
    edit(file, "e", "a")
    assert builds(module, "mine")


def test_a_module_that_reads_the_environment_runs_at_each_start(module, build, builds):
    Path("my_words.py").write_text("import os\nSTART = os.environ.get('START', '')")
    build(module, "mine")
    assert builds(module, "mine")


def test_a_token_file_is_hashed_once_until_it_is_written(checkpoint, monkeypatch):
    hashed, file_hash = [], store.file_hash
    built = stores.small_store(Path("store"), checkpoint.tokenizer)
    monkeypatch.setattr(store, "_CLOCK_TICK", -1)
    monkeypatch.setattr(store, "file_hash", lambda path: hashed.append(path) or file_hash(path))
    for _ in range(2):
        store.Store(built.root, built.tokenizer).open(built.task("few"), "train")
    (path,) = hashed
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(InputError, match="does not match its hash"):
        store.Store(built.root, built.tokenizer).open(built.task("few"), "train")


def test_a_bucket_is_copied_once(checkpoint, tmp_path, monkeypatch):
    built, bucket = (
        stores.small_store(Path("store"), checkpoint.tokenizer),
        f"memory://{tmp_path.name}",
    )
    transfer.check_target(bucket)
    transfer.publish(built, ["both"], bucket)
    transfer.fetch(bucket, store.Store(Path("copy"), built.tokenizer), ["both"])
    stores.add_task(built, "few", {"train": stores.examples(5)})
    with monkeypatch.context() as patch:
        patch.setattr(transfer, "copy_file", lambda source, _: pytest.fail(f"copied {source}"))
        transfer.fetch(bucket, store.Store(Path("copy"), built.tokenizer), ["both"])
    transfer.publish(built, ["few"], bucket)
    transfer.fetch(bucket, copy := store.Store(Path("copy"), built.tokenizer), ["both"])
    assert len(copy.open(copy.task("few"), "train")) == 5


def test_only_tensorflow_is_told_not_to_look_for_a_vms_credentials():
    """TensorFlow reads the C environment, and google-auth and gcsfs read Python's."""
    code = (
        "import ctypes, os, sys\n"
        "from unittest import mock\n"
        "sys.modules['tensorflow'] = stand_in = mock.Mock()\n"
        "stand_in.config.list_physical_devices.side_effect = EOFError\n"
        "try: import fidicl_jax.tasks\n"
        "except EOFError: (getenv := ctypes.CDLL(None).getenv).restype = ctypes.c_char_p\n"
        "print(getenv(b'NO_GCE_CHECK'), os.environ.get('NO_GCE_CHECK'))"
    )
    unset = {name: value for name, value in os.environ.items() if name != "NO_GCE_CHECK"}
    done = subprocess.run([sys.executable, "-c", code], env=unset, cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"b'true'", b"None"], done.stderr
