"""The paper's run-time table, on this machine."""
