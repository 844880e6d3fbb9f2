"""FiD-ICL in JAX and Flax. The names exported here are the public Python interface."""

from fidicl_jax.errors import FidiclWarning, InputError

__all__ = ["FidiclWarning", "InputError"]
