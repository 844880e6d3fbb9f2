"""The paper's evaluation protocol, its result folders, and the report on them."""
