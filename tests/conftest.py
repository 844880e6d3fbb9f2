import os
from pathlib import Path

# Before JAX starts: four simulated devices, and no search for accelerators or their servers.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tiny models spend far longer in the compiler than in its output.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FIDICL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("FIDICL_DATA_DIR")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FIDICL_DATA_DIR does not name a data mirror")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_v10_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_model(tmp_path_factory.mktemp("tiny-v10"), version="1.0")


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def checkpoint(tiny_folder):
    from fidicl_jax.model.checkpoint import load_checkpoint

    return load_checkpoint(tiny_folder)


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    from tests import tiny

    return tiny.save_causal(tmp_path_factory.mktemp("gpt2"))
