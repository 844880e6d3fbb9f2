"""seqio tasks and mixtures. Importing this registers them all, and reads no data."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# TensorFlow reads this whenever it wants a token for a bucket, so it has to stay: without it, it
# asks a cloud metadata server. `putenv` reaches native code and leaves `os.environ` alone. There,
# gcsfs would find it, and go to a bucket that the user names without the VM's credentials.
os.putenv("NO_GCE_CHECK", os.environ.get("NO_GCE_CHECK", "true"))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences TensorFlow while it loads, when it writes to standard error at any log level."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        # It reads these two only once, as it loads.
        for name, value in (("TF_CPP_MIN_LOG_LEVEL", "3"), ("TF_ENABLE_ONEDNN_OPTS", "0")):
            if name not in os.environ:
                os.environ[name] = value
                undo.callback(os.environ.pop, name)
        nowhere, saved = os.open(os.devnull, os.O_WRONLY), os.dup(2)
        undo.callback(os.close, nowhere)
        undo.callback(os.close, saved)
        undo.callback(os.dup2, saved, 2)
        os.dup2(nowhere, 2)
        yield


with _quietly():
    import tensorflow as tf

    # TensorFlow only reads data here, and would otherwise take the GPU's memory from JAX.
    if tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")

    from fidicl_jax.tasks import bigbench, catalog, meta_test, p3, registry, tasksource_tasks
    from fidicl_jax.tasks.own import add_task

__all__ = ["add_task"]

_earlier = catalog.names()  # a user may have registered plain seqio tasks already
for _family in (p3, meta_test, bigbench, tasksource_tasks):
    _family.register()
registry.BUILT_IN.update(catalog.names() - _earlier)
catalog.register_mirror()
