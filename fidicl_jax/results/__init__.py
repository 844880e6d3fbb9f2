"""The folders that evaluations, studies and CrossFit write, and their averages. It needs no JAX."""
