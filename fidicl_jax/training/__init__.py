"""Objectives, the compiled step, and the loop with its checkpoints and logs."""
