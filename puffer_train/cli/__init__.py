"""The `puffer` command.

Each of its commands is a module here, listed in `main.COMMANDS`, with `add_arguments(parser)` and
`run(args)`, which returns what `--json` prints. It may define `show(result)`, which prints for a
person instead, and may set `args.exit_status`.
"""
