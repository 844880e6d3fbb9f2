"""T5, its tokenizer and its checkpoints."""
