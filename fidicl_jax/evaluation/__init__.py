"""The paper's evaluation protocol: what to measure, and scoring it into a result folder."""
