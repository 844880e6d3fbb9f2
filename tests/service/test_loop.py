"""The practitioner's whole loop, through the command alone.

scripts/check-install runs it on the installed wheel, which FIDICL_COMMAND names.
"""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

ENCODER = ["--model", "sentence-transformers/all-MiniLM-L6-v2"]


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_in(path):
    """Labels all but the last row, as someone who was interrupted would."""
    answers = {row["id"]: row["label"] for row in read(Path(__file__).with_name("demo_labels.csv"))}
    rows = read(path)
    assert {row["label"] for row in rows} == {""}
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows([*(row | {"label": answers[row["id"]]} for row in rows[:-1]), rows[-1]])
    return {row["id"] for row in rows[:-1]}


@pytest.mark.slow
def test_from_an_unlabelled_file_to_an_answer_over_http(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("XLA_FLAGS", "")
    installed = os.environ.get("FIDICL_COMMAND")
    program = [installed] if installed else [sys.executable, "-m", "fidicl_jax"]

    def fidicl(words, *more):
        return subprocess.check_output([*program, *words.split(), *more], text=True)

    fidicl("demo --copy .")
    fidicl("suggest --pool pool.csv --output next.csv", *ENCODER)
    first = fill_in("next.csv")
    fidicl("predict --support next.csv --save-classifier c.safetensors", *ENCODER)
    fidicl("suggest --pool pool.csv --classifier c.safetensors --output next.csv")
    assert all(row["guess"] for row in read("next.csv"))
    assert not first & fill_in("next.csv")
    fidicl("predict --classifier c.safetensors --add next.csv --save-classifier c.safetensors")
    calibrating = "--precision 0.8 --save-classifier built --include-model --report page.html"
    check = "check --classifier c.safetensors --labelled heldout.csv --json"
    checked = json.loads(fidicl(f"{check} {calibrating}"))
    assert len(checked["classifier"]["shots"]) == 30
    assert checked["accuracy"] > 0.75 and checked["calibration"]["coverage"] > 0.5

    Path("built").rename("moved")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "FIDICL_TOKEN": "secret"}
    offline["HF_HUB_CACHE"] = offline["HF_HOME"]
    command = [*program, "serve", "--classifier", "moved", "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | offline
    ) as server:
        try:
            ready = (re.search(r"Ready at (http://127.0.0.1:\d+)", line) for line in server.stderr)
            url = next(filter(None, ready))[1]
            body = json.dumps({"texts": ["My parcel never arrived.", ""]}).encode()
            request = urllib.request.Request(
                f"{url}/predict", body, {"Authorization": "Bearer secret"}
            )
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            parcel, empty = json.load(direct.open(request))["predictions"]
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    assert (parcel["label"], parcel["reason"], empty["reason"]) == ("delivery", None, "empty")
    assert parcel["confidence"] == parcel["probabilities"]["delivery"] >= checked["threshold"]
