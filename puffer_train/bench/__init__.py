"""The benchmarks behind `puffer bench`, which cli/bench.py lists."""
