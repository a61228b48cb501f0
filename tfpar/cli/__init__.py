"""The `tfpar` command: one module a subcommand."""
