import json
import re
import shlex
from pathlib import Path

import pytest

from puffer_train.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)" ]+)', re.sub("`.*?`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_python_tutorials_game_passes_its_check_and_is_learned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    text = (ROOT / "docs" / "python-tutorial.md").read_text()
    game, *others = re.findall(r"(?s)```python\n(.*?)```", text)
    Path("crossing.py").write_text(game)
    Path("crossing.ini").write_text(re.findall(r"(?s)```ini\n(.*?)```", text)[0])
    for code in others:
        exec(code, names := {})
    names["test_the_far_side_pays"]()
    check, train = (shlex.split(x)[1:] for x in re.findall(r"(?m)^puffer \w+ crossing.*", text))
    assert main([*check, "--steps=100"]) == 0
    capsys.readouterr()
    assert main([*train, "--device=cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["crossed"] > 0.9
