"""The readout: a closed-form way for a T5 with no fusion training to learn from the shots."""
