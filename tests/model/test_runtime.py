from types import SimpleNamespace

import pytest

from fidicl_jax.model.runtime import has_fast_bfloat16


@pytest.mark.parametrize(
    ("device", "cpu", "fast"),
    [
        ({"platform": "tpu"}, "", True),
        ({"platform": "gpu", "compute_capability": "9.0"}, "", True),
        ({"platform": "gpu", "compute_capability": "7.5"}, "amx_bf16", False),
        ({"platform": "cpu"}, "AuthenticAMD avx2", False),
        ({"platform": "cpu"}, "AuthenticAMD avx512f avx512_bf16", True),
        ({"platform": "cpu"}, "GenuineIntel avx512f avx512_bf16", False),
    ],
)
def test_bfloat16_only_where_it_is_faster(tmp_path, device, cpu, fast):
    (tmp_path / "cpuinfo").write_text(cpu)
    assert has_fast_bfloat16(SimpleNamespace(**device), tmp_path / "cpuinfo") == fast
