"""What the commands that read tasks share: the registries, users' tasks, and the store."""

from fidicl_jax.config.data import Data, Task  # noqa: F401
