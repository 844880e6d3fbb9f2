import numpy as np
import pytest
import torch

from fidicl_jax.errors import InputError
from fidicl_jax.model.files import locate
from fidicl_jax.model.tensors import list_tensors


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request, tmp_path):
    def save(content):
        path = tmp_path / "pytorch_model.bin"
        torch.save(content, path, _use_new_zipfile_serialization=request.param)
        return path

    return save


def read(path):
    return {name: tensor.read() for name, tensor in list_tensors(locate(path.parent)).items()}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_views_and_types(save):
    whole = torch.arange(24.0).reshape(4, 6)
    saved = torch.nn.Linear(2, 3).state_dict()
    saved.update(whole=whole, turned=whole.T, part=whole[1:, ::2], scalar=whole[1, 1])
    saved.update(half=whole.half(), brain=whole.bfloat16(), param=torch.nn.Parameter(whole))
    found = read(save(saved))
    assert found.keys() == saved.keys()
    for name, tensor in saved.items():
        np.testing.assert_array_equal(found[name].astype(np.float32), tensor.detach().float())


def test_no_code_runs(save, tmp_path):
    with pytest.raises(InputError, match=r"holds .*open"):
        read(save({"weight": Call(open, str(tmp_path / "ran"), "w")}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(1, (4,), (1,)), (0, (3,), (2,)), (-1, (2,), (1,)), (0, (2,), (-1,)), (0, (10**9,), (0,))],
)
def test_a_view_stays_inside_its_storage(save, offset, shape, strides):
    rebuild, (storage, *_) = torch.zeros(4).__reduce_ex__(2)
    with pytest.raises(InputError, match="outside its storage"):
        read(save({"weight": Call(rebuild, storage, offset, shape, strides, False, {})}))


@pytest.mark.parametrize(
    ("content", "message"),
    [({"model": {}}, "not a plain table"), ({"ids": torch.arange(3)}, "only float32")],
)
def test_other_content(save, content, message):
    with pytest.raises(InputError, match=message):
        read(save(content))


def test_a_file_cut_anywhere(save):
    path = save({"weight": torch.ones(50)})
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"pytorch_model\.bin"):
            read(path)
