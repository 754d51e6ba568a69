import subprocess
import sys

from puffer_train.core import paths, schema


def test_the_kernels_header_is_what_the_schema_makes():
    assert (paths.SOURCES / "schema.h").read_text() == schema.c_header(), "Run the build."


def test_the_schema_needs_no_torch():
    program = "import sys, puffer_train.core.schema; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
