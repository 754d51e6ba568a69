"""The `puffer` command. Each module with `add_arguments` and `run` is one of its commands."""
