"""Benchmarks. Each module with `add_arguments` and `run` is one that `puffer bench` runs."""
