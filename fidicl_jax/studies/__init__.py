"""Studies: many trainings and evaluations from one gin file, each in a process of its own."""
