"""Runs a `fidicl` command on a TPU pod, a GPU host or Slurm. Nothing here imports JAX."""
