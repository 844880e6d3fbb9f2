"""Predicts the scores of experiments from their settings (Ye et al., 2023)."""
