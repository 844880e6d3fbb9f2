"""A start trusts a built store without the registries, and never a stale one."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.cli.main import main
from fidicl_jax.config.data import Data, Task
from fidicl_jax.data import provenance, store, transfer
from fidicl_jax.io import modules
from tests import stores
from tests.tasks.mock_hub import P3, p3_rows

ROOT = Path(__file__).parents[2]
TASK, OTHER = "glue_mrpc_equivalent", "glue_mrpc_paraphrase"


@pytest.fixture(autouse=True)
def workspace(checkpoint, hub, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    hub.upload(P3, TASK, OTHER, train=p3_rows(9))
    Path("rows.csv").write_text("text,label\nsoup,good\n")
    yield
    modules.unload()


@pytest.fixture
def build(checkpoint):
    return lambda data, *names: data.build_store(checkpoint.tokenizer, names, skip_absent=True)


@pytest.fixture
def builds(checkpoint, monkeypatch):
    """Whether a new process would turn to the registries."""

    def start(data, *names, skip_absent=False):
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "seqio")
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
        "import sys; from fidicl_jax.cli import main; from fidicl_jax.training import loop\n"
        "def stop(job, *_):\n"
        "    heavy = sys.modules.keys() & {'tensorflow', 'seqio', 'datasets', 'tasksource'}\n"
        "    sys.exit(print(job.sampler.tasks[0].name, heavy))\n"
        "loop.train = stop\n"
        "main.main(sys.argv[1:])"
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


def test_a_module_that_imports_no_seqio_keeps_the_quick_start(build, builds):
    Path("my_methods.py").write_text("import my_words")
    Path("my_words.py").write_text("START = 'Review: '")
    build(data := Data(modules=["my_methods.py"]), TASK)
    assert not builds(data, TASK)
    edit("my_words.py", "e", "a")  # it may have defined the task before
    assert builds(data, TASK)


def test_a_module_with_tasks_is_checked_at_each_start(checkpoint, build):
    Path("my_tasks.py").write_text(
        "from fidicl_jax.tasks import add_task\n"
        "add_task('mine', template=open('template.txt').read(), train='rows.csv')"
    )
    Path("template.txt").write_text("Review: {{ text }} ||| {{ label }}")
    build(Data(modules=["my_tasks.py"]), "mine")
    edit("template.txt", "Review", "Remark")
    code = (
        "from fidicl_jax.config.data import Data\n"
        "from fidicl_jax.model.checkpoint import load_tokenizer\n"
        f"tokenizer, data = load_tokenizer({checkpoint.name!r}), Data(modules=['my_tasks.py'])\n"
        "store = data.open_store(tokenizer, ['mine'], build=True, skip_absent=False)\n"
        "print(tokenizer.decode(store.open(store.task('mine'), 'train')[0].input))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (done.stdout, done.stderr) == (b"Remark: soup\n", b"")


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
        "print(getenv(b'NO_GCE_CHECK'), os.environ.get('NO_GCE_CHECK'))\n"
        "print(getenv(b'TF_CPP_MIN_LOG_LEVEL'), getenv(b'TF_ENABLE_ONEDNN_OPTS'))"
    )
    unset = {name: value for name, value in os.environ.items() if name[:3] not in ("NO_", "TF_")}
    done = subprocess.run([sys.executable, "-c", code], env=unset, cwd=ROOT, capture_output=True)
    assert done.stdout.split() == [b"b'true'", b"None", b"None", b"None"], done.stderr
