"""The gin names, and `load_config`, which fills one frozen `Experiment` from gin files."""
