"""CrossFit (Ye et al., 2021): learn upstream on some tasks, then fine-tune on others."""
