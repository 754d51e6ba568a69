import re
import shlex
import sys
from pathlib import Path

from puffer_train.cli.main import main

PAGE = Path(__file__).parents[2] / "docs" / "environments.md"


def test_the_pages_examples_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    blocks = re.findall(r"```(python|sh)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(blocks) == 7
    for language, code in blocks:
        if file := re.match(r"# (\w+)\.py\n", code):
            Path(f"{file[1]}.py").write_text(code)
            monkeypatch.delitem(sys.modules, file[1], raising=False)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                assert main(shlex.split(line)[1:]) == 0, line
