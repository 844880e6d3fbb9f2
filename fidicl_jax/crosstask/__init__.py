"""Other systems that learn new tasks from old ones, on the shared model, tasks and loop."""
