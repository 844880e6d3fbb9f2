import json

import pytest

from fidicl_jax.errors import InputError
from fidicl_jax.model.files import locate
from fidicl_jax.model.record import Record


@pytest.mark.parametrize(
    ("name", "fusion", "layout"),
    [
        ("qinyuany/fid-icl-t5-lm-xl", "fid", "paper"),
        ("qinyuany/concat-icl-t0-base", "concat", "paper"),
        ("/models/ensemble-icl-t0-3b", "ensemble", "paper"),
        ("/cache/models--qinyuany--fid-icl-t0-large/snapshots/0fc9dd", "fid", "paper"),
        ("google/t5-base-lm-adapt", None, "paper"),
        ("qinyuany/my-t0-3b", None, "paper"),
        ("bigscience/T0_3B", None, "paper"),
        ("bigscience/T0pp", None, "paper"),
        ("google/flan-t5-base", None, "t5"),
        ("/runs/t0/model", None, "t5"),
        ("/runs/fid-icl-t0-base/other", None, "t5"),
        ("/runs/checkpoint0", None, "t5"),
    ],
)
def test_names(name, fusion, layout):
    assert Record.from_name(name) == Record(fusion=fusion, layout=layout)


@pytest.mark.parametrize(
    ("folder", "saved_from", "fusion", "layout"),
    [
        ("mine", "qinyuany/fid-icl-t5-lm-base", "fid", "paper"),
        ("mine", "google/t5-base-lm-adapt", None, "paper"),
        ("mine", "C:\\models\\concat-icl-t0-3b", "concat", "paper"),
        ("mine", "google/flan-t5-base", None, "t5"),
        ("mine", None, None, "t5"),
        ("ensemble-icl-t0-base", "qinyuany/fid-icl-t0-base", "ensemble", "paper"),
    ],
)
def test_a_renamed_folder_goes_by_its_config(tmp_path, folder, saved_from, fusion, layout):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "config.json").write_text(json.dumps({"_name_or_path": saved_from}))
    record = Record.from_files(locate(tmp_path / folder))
    assert record == Record(fusion=fusion, layout=layout)
    record.save(tmp_path)
    assert not Record.from_files(locate(tmp_path)).is_inferred


def test_the_file_outranks_the_name(tmp_path):
    folder = tmp_path / "fid-icl-t0-base"
    folder.mkdir()
    assert Record.from_files(locate(folder)).fusion == "fid"
    record = Record(fusion="ensemble", ensemble_rule="sum-prob", length_normalize=True)
    record.save(folder)
    assert Record.from_files(locate(folder)) == record


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"format_version": 3, "new": 1}, "needs a newer fidicl-jax"),
        ({"format_version": None}, "format_version must be 1"),
        ({"layuot": "t5"}, "did you mean layout"),
        ({"layout": "gpt"}, "unknown layout"),
        ({"ensemble_rule": 3}, "unknown ensemble rule"),
        ({"fusion": []}, "fusion must be"),
        ({"length_normalize": "no"}, "True or False"),
    ],
)
def test_bad_files(saved, message, tmp_path):
    (tmp_path / "fidicl.json").write_text(json.dumps({"format_version": 1} | saved))
    with pytest.raises(InputError, match=f"fidicl.json.*{message}"):
        Record.from_files(locate(tmp_path))
