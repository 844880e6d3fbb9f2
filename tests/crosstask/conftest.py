"""Made-up tasks, and commands on a store of them."""

import numpy as np
import pytest

from fidicl_jax.cli.main import main
from fidicl_jax.data.examples import Example
from fidicl_jax.data.store import Store
from tests import stores

SMALL = """
T5Config.d_model = 16
T5Config.d_ff = 32
T5Config.encoder_layers = 1
T5Config.decoder_layers = 1
Model.dropout_rate = 0
Training.save_every = 1000
"""


@pytest.fixture(scope="session")
def store(tmp_path_factory, checkpoint):
    """`same` and `opposite` give the same inputs opposite labels."""
    made = Store(tmp_path_factory.mktemp("crosstask"), checkpoint.tokenizer)
    choices = tuple(tuple(checkpoint.tokenizer.encode(word)) for word in ("yes", "no"))

    def rows(numbers, flip):
        return [
            Example(
                np.array([100 + n % 2, 200 + n // 2 % 5, 300 + n // 10]),
                choices[(n + flip) % 2],
                choices,
                (n + flip) % 2,
                row=n,
            )
            for n in numbers
        ]

    for name, flip in (("same", 0), ("opposite", 1), ("new", 0), ("twin", 0)):
        splits = {"train": rows(range(80), flip), "validation": rows(range(16), flip)}
        stores.add_task(made, name, splits, dataset="same" if name == "twin" else None)
    return made


@pytest.fixture(scope="session")
def fidicl(store, tmp_path_factory):
    """Runs a command on the store. Gin files and bindings go on top of a very small model."""
    small = tmp_path_factory.mktemp("gin") / "small.gin"
    small.write_text(SMALL)

    def run(command, *flags, gin=None, bind=()):
        files = ["--gin_file", gin, "--gin_file", small] if gin else []
        bindings = [f"--gin.{one}" for one in bind]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fidicl_jax.config.data.has_extra", lambda: False)
            return main([command, *map(str, [*flags, "--store", store.root, *files]), *bindings])

    return run
