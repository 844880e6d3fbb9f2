"""The few-shot classifier and its readout."""
