"""Paths, atomic writes, locks, format versions, identities and progress."""
