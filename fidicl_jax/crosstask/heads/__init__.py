"""tasksource's multi-task encoder (Sileo, 2023): one encoder, and a head for each task."""
