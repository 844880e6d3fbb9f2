"""The functions that do a whole job from an `Experiment`. Each command calls one of them."""
