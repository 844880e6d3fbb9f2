"""Builds from a mock Hub: what is fetched, which commit is read, and what a failure is called."""

import errno
import logging
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import seqio
from huggingface_hub import constants

from fidicl_jax import FidiclWarning, InputError
from fidicl_jax.data import transfer
from fidicl_jax.data.store import Store
from fidicl_jax.io.paths import cache_dir
from fidicl_jax.model.checkpoint import load_tokenizer
from fidicl_jax.tasks import add_task, annotated, parquet
from fidicl_jax.tasks import build as building
from fidicl_jax.tasks.build import build
from fidicl_jax.tasks.hub import Unreachable, asking
from fidicl_jax.tasks.rows import Absent
from tests.tasks.mock_hub import P3, p3_row, p3_rows

TASK, OTHER = "glue_mrpc_equivalent", "glue_mrpc_paraphrase"
RELEASED_MODEL = Path(__file__).parents[1] / "released/ff060b6/model"
BIGBENCH = {"inputs": "Is it?", "targets": ["No"], "multiple_choice_targets": ["Yes", "No"]}


@pytest.fixture
def tokenizer(request, tiny_folder):
    return load_tokenizer(getattr(request, "param", tiny_folder))


@pytest.fixture
def run(tokenizer, hub, tmp_path):
    """Builds as a new process would, with the requests counted afresh."""

    def run(*names, root="store", **options):
        hub.requests.clear()
        build(Store(tmp_path / root, tokenizer), names or [TASK], **options)
        return Store(tmp_path / root, tokenizer)

    return run


def rows(store, name=TASK):
    file = store.open(store.task(name), "train")
    return {one.row: store.tokenizer.decode(one.input) for one in file}


def test_p3_is_read_without_its_card_or_its_other_splits(hub, run):
    train = [p3_row("first", "Yes"), p3_row("hidden", "<NO LABEL>")]
    hub.upload(P3, TASK, OTHER, train=train, validation=p3_rows(9), test=p3_rows(9))
    store = run()
    (example,) = store.open(store.task(TASK), "train")
    assert (store.tokenizer.decode(example.input), example.gold) == ("first", 1)
    assert store.task(TASK).splits["train"].skipped == 1
    files = {one.path.partition(hub.heads[P3])[2] for one in hub.requests[1:]}
    assert files == {f"/{TASK}/train-00000-of-00001.parquet"}
    run()
    assert not hub.requests


def test_a_cap_fetches_a_spread_of_row_groups_and_says_so_first(hub, run, caplog):
    hub.upload(P3, TASK, train=p3_rows(120_000), shards=3, group_rows=1000)
    whole = sum(map(len, hub.commits[P3, hub.heads[P3]].values()))
    told = []
    hub.fault = lambda path: told.append("downloads" in caplog.text)
    with caplog.at_level(logging.INFO, "fidicl_jax"):
        store = run(max_rows=9_500)
    kept = rows(store)
    assert len(kept) == 9_500 and all(text == f"row {n}" for n, text in kept.items())
    assert {n // 1000 for n in kept} == set(range(6, 120, 12))
    assert store.task(TASK).splits["train"].source_rows == 120_000
    assert sum(one.sent for one in hub.requests) < whole / 4
    fetched = sum(one.sent for one, after in zip(hub.requests, told, strict=True) if after)
    said = re.search(r"downloads about ([\d.]+) kB and wants about .* of disk", caplog.text)
    assert float(said[1]) * 1000 == pytest.approx(fetched, rel=0.01)

    run(root="second", max_rows=9_400)  # from the same groups, which the cache has
    assert [one.path for one in hub.requests] == [f"/api/datasets/{P3}/revision/main?blobs=true"]


def test_a_small_cap_reads_one_file_and_several_of_its_groups(hub, run):
    hub.upload(P3, TASK, train=p3_rows(3000), shards=3, group_rows=50)
    kept = rows(run(max_rows=40))
    assert {n // 1000 for n in kept} == {1} and len({n // 50 for n in kept}) >= 7


def test_where_every_group_is_read_the_rows_are_those_of_the_release(hub, run):
    hub.upload(P3, TASK, train=p3_rows(400), group_rows=50)
    assert list(rows(run(max_rows=30))) == sorted(np.random.default_rng(42).choice(400, 30, False))


def test_a_commit_holds_until_it_is_refreshed_or_another_is_named(hub, run):
    first = hub.upload(P3, TASK, OTHER, train=p3_rows(1, "first"))
    run()
    hub.upload(P3, TASK, OTHER, train=p3_rows(1, "second"))
    assert rows(run(OTHER), OTHER) == {0: "first 0"}
    assert rows(run(refresh=True)) == rows(run(OTHER), OTHER) == {0: "second 0"}
    assert rows(run(revisions={P3: first})) == {0: "first 0"}
    assert rows(run()) == {0: "second 0"} and not hub.requests
    with pytest.raises(InputError, match="no revision 'mian' of bigscience/P3"):
        run(revisions={P3: "mian"}, skip_absent=True)
    with pytest.warns(FidiclWarning, match="bigscience/p3, which no task here reads"):
        run(revisions={"bigscience/p3": first})


def test_a_published_store_keeps_its_commits(hub, run, tmp_path):
    hub.upload(P3, TASK, train=p3_rows(2, "first"))
    transfer.publish(run(), [TASK], str(tmp_path / "copy"))
    hub.upload(P3, TASK, train=p3_rows(2, "second"))
    shutil.rmtree(cache_dir())
    assert rows(run(root="copy", max_rows=1)).popitem()[1].startswith("first")


def test_an_own_hub_task_is_pinned_and_may_name_a_slice(hub, run):
    hub.upload("me/notes", "default", train=[{"text": f"old {n}"} for n in range(4)])
    add_task("notes", dataset="me/notes", train="train[:2]", template="{{ text }} ||| yes")
    try:
        assert rows(run("notes"), "notes") == {0: "old 0", 1: "old 1"}
        hub.upload("me/notes", "default", train=[{"text": "new"}])
        assert len(rows(run("notes", max_rows=1), "notes")) == 1
        assert rows(run("notes", refresh=True), "notes") == {0: "new"}
    finally:
        seqio.TaskRegistry.remove("notes")


def upload_one_of_each(hub):
    hub.upload(P3, TASK, train=p3_rows(4))
    hub.upload("tasksource/bigbench", "winowhy", train=[BIGBENCH], validation=[BIGBENCH])
    wrong = {f"distractor{n}": f"wrong {n}" for n in (1, 2, 3)}
    sciq = [{"question": f"Why {n}?", "correct_answer": "right", **wrong} for n in range(9)]
    hub.upload("allenai/sciq", "default", train=sciq, validation=sciq)


@pytest.mark.parametrize(
    ("name", "where", "fault", "cause"),
    [
        (TASK, "/api/", 429, "429 Too Many Requests"),
        (TASK, "/cdn/", 503, "503"),
        (TASK, "/cdn/", "hang", "timed out"),
        ("winowhy", "README", 429, "429"),
        ("winowhy", "/tree/", 500, "500"),
        ("winowhy", ".parquet", 429, "429"),
        ("tasksource_sciq", "README", 502, "502"),
        ("tasksource_sciq", ".parquet", 403, "403"),
    ],
)
def test_a_failed_request_is_never_absence(hub, run, monkeypatch, name, where, fault, cause):
    upload_one_of_each(hub)
    hub.fault = lambda path: fault if where in path else None
    with monkeypatch.context() as patch, pytest.raises(InputError, match=cause) as raised:
        patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05 if fault == "hang" else 60)
        run(name, skip_absent=True)
    assert "absent" not in str(raised.value)
    hub.fault = lambda path: None
    assert run(name).select(name).tasks


def test_a_file_that_the_hub_lists_is_never_absent(hub, run):
    card = {"config_name": "default", "data_files": [{"split": "train", "path": "rows.jsonl"}]}
    files = {"README.md": f"---\nconfigs: [{card}]\n---\n".encode(), "rows.jsonl": b'{"a": 1}'}
    hub.commit("allenai/sciq", files)
    hub.fault = lambda path: 503 if "/tree/" in path or "/paths-info/" in path else None
    with pytest.raises(InputError, match=r"rows\.jsonl failed, though the Hub lists it"):
        run("tasksource_sciq", skip_absent=True)


@pytest.mark.parametrize("name", [TASK, "winowhy", "tasksource_sciq"])
def test_a_full_disk_is_never_absence(hub, run, monkeypatch, name):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    upload_one_of_each(hub)
    monkeypatch.setattr(parquet.pq, "write_table", full)
    monkeypatch.setattr(datasets.arrow_writer.ArrowWriter, "finalize", full)
    with pytest.raises(OSError, match="No space left on device: '/"):
        run(name, skip_absent=True)


@pytest.mark.parametrize(
    ("answers", "kind", "cause"),
    [
        ([404], Absent, "Unable to find"),
        ([410], Absent, "Unable to find"),
        ([403], Unreachable, "answered 403"),
        ([503], Unreachable, "answered 503"),
        ([503, 200], Unreachable, "though the file is there"),
    ],
)
def test_a_plain_url_is_absent_only_if_its_server_says_so(hub, tmp_path, answers, kind, cause):
    hub.fault = lambda path: answers[min(len(hub.requests), len(answers) - 1)]
    with pytest.raises(kind, match=cause), asking("task", tmp_path):
        datasets.load_dataset("csv", data_files=f"{hub.url}/rows.csv")


@pytest.mark.parametrize(
    "fault", [MemoryError(), OSError(errno.EACCES, "denied"), OSError(errno.EMFILE, "too many")]
)
def test_a_fault_of_this_machine_is_never_absence(tmp_path, fault):
    for guard in (asking("task", tmp_path), annotated.library("task")):
        with pytest.raises(type(fault)) as raised, guard:
            raise datasets.exceptions.DatasetGenerationError from fault
        assert raised.value is fault


def test_what_the_hub_lacks_gates_or_has_as_a_script_is_absent(hub, run):
    upload_one_of_each(hub)
    hub.gated.add("allenai/sciq")
    hub.commit("tasksource/bigbench", {"bigbench.py": b""})
    names = [TASK, OTHER, "winowhy", "tasksource_sciq", "tasksource_glue_cola"]
    store = run(*names, skip_absent=True)
    remedies = [" ".join(store.select(name).absent.values()) for name in names]
    causes = ["^$", f"no {OTHER}/train-", "a script", "gated", "no such data set"]
    assert all(map(re.search, causes, remedies)), remedies
    with pytest.raises(InputError, match=r"absent: winowhy .* a script.*--skip-absent"):
        run(TASK, "winowhy")


@pytest.mark.parametrize("tokenizer", [RELEASED_MODEL], indirect=True, ids=["released"])
def test_a_store_of_the_release_serves_with_no_request(hub, run, monkeypatch):
    """Version 0.1.0 built `released_store` from `upload_one_of_each`."""
    shutil.copytree(Path(__file__).with_name("released_store"), "store")
    names = [TASK, "winowhy", "tasksource_sciq"]
    hub.upload(P3, TASK, train=p3_rows(4, "new"))
    with pytest.warns(FidiclWarning, match="source of 3 tasks.*--refresh"):
        assert "row" in rows(run(*names))[0] and not hub.requests
    assert "row" in rows(run(*names))[0] and not hub.requests

    for n, options in enumerate(
        ({"max_rows": 2}, {"refresh": True}, {"revisions": {P3: "main"}}, {})
    ):
        shutil.copytree("store", f"copy{n}")
        monkeypatch.setattr(building, "RENDERING", 1 if options else 2)
        assert all("new" in text for text in rows(run(root=f"copy{n}", **options)).values())
