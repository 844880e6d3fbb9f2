"""A task-level mixture of experts (Ye et al., 2022), in which an expert is a whole layer."""
