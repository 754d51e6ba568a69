"""The benchmarks behind `puffer bench`, which cli/bench.py lists."""

from puffer_train.core import paths

__path__.append(str(paths.BENCHMARKS))  # the races against other libraries
