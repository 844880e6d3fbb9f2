"""Examples, templates and users' files."""
