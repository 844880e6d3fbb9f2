"""The `fidicl` command: one thin module a subcommand."""
