"""NVRTC takes every kernel without a warning, and the cache never costs more than a recompile."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from puffer_train.backend import nvrtc
from puffer_train.backend.cache import cached
from puffer_train.core import paths
from puffer_train.core.errors import UsageError
from puffer_train.games.game import CompiledGame

FILES = sorted(path.name for path in (paths.SOURCES / "cuda").glob("*.cu"))
ARCHITECTURES = (80, 89, 90, 120)


def examples(file):
    """A file's `// Example constants:` comments. An indented line goes on from the one above."""
    text = re.sub(r"\n//  +", " ", (paths.SOURCES / "cuda" / file).read_text())
    for line in re.findall(r"^// Example constants:(.*)$", text, re.MULTILINE) or [""]:
        yield nvrtc.Source.of(
            file, dict(word.split("=", 1) for word in line.split() if "=" in word)
        )


@pytest.mark.parametrize("file", FILES)
def test_kernel_compiles_without_warnings_for_every_architecture(file):
    first, *others = examples(file)
    jobs = [(first, architecture) for architecture in ARCHITECTURES]
    jobs += [(source, ARCHITECTURES[i % len(ARCHITECTURES)]) for i, source in enumerate(others)]
    if '"cuda/kernel.h"' in (paths.SOURCES / "cuda" / file).read_text():
        jobs.append((nvrtc.Source.of(file, dict(first.constants, PT_LOCKSTEP=1)), 90))
    with ThreadPoolExecutor(2) as pool:
        for code, messages in pool.map(lambda job: nvrtc.compile_source(*job), jobs):
            assert code.startswith(b"\x7fELF")
            assert messages == ""


@pytest.mark.parametrize(
    ("file", "own"),
    [
        ("layered_mingru.cu", {"PT_COLUMNS": 2, "PT_PAIRED": 1, "PT_KEEPS": 1}),
        ("layered_product.cu", {"PT_COLUMNS": 4}),
    ],
)
def test_hoppers_own_instructions_compile_without_warnings(file, own):
    """One of which would say that its products have been made to wait for each other."""
    hopper = {"PT_HOPPER": 1, "PT_STAGES": 4, "PT_SHARED_BYTES": 232_448}
    for example in examples(file):
        source = nvrtc.Source.of(file, dict(example.constants) | hopper | own)
        assert nvrtc.compile_source(source, 90)[1] == ""


def test_a_header_that_uses_all_of_version_1_of_the_contract_compiles_for_a_gpu():
    game = CompiledGame(str(Path(__file__).parents[1] / "fixtures/release-0.1.0/tour/tour.h"), {})
    source = nvrtc.Source.of("game.cu", game.kernel_constants | {"PT_STAGED": 0})
    code, messages = nvrtc.compile_source(source, 80)
    assert code.startswith(b"\x7fELF") and messages == ""


def test_a_compile_error_shows_the_line(tmp_path):
    header = tmp_path / "broken.h"
    header.write_text("\n\nint x = undeclared;\n")
    source = nvrtc.Source.of("game.cu", {"PT_GAME_HEADER": f'"{header}"', "PT_STAGED": 0})
    with pytest.raises(UsageError, match=r"broken\.h\(3\)"):
        nvrtc.compile_source(source, 90)


def test_an_edit_to_an_included_file_changes_the_cache_key(tmp_path):
    (tmp_path / "game.h").write_text('#include "rules.h"\n')
    source = nvrtc.Source.of("game.cu", {"PT_GAME_HEADER": f'"{tmp_path}/game.h"'})
    keys = []
    for rule in ("int a;", "int b;", "int a;"):
        (tmp_path / "rules.h").write_text(rule)
        keys.append(source.digest(90))
    assert keys[0] == keys[2] != keys[1]
    assert source.digest(80) != keys[2]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUFFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_builds_once(cache):
    assert cached("key", lambda: b"first") == cached("key", lambda: b"second") == b"first"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_built_again_with_a_note(cache, damage, caplog):
    cached("key", lambda: b"first")
    entry = cache / "kernels" / "key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: b"second") == cached("key", lambda: b"third") == b"second"
    assert caplog.text.count(f"{cache / 'kernels'} holds damaged files") == 1


def test_a_cache_that_cannot_be_written_is_done_without(cache, caplog):
    cache.write_text("a file where the folder should be")
    assert [cached("key", lambda x=x: x) for x in (b"first", b"second")] == [b"first", b"second"]
    assert caplog.text.count("Set PUFFER_CACHE") == 1


def test_many_can_fill_the_cache_at_once(cache):
    content = bytes(range(256)) * 4000
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached("key", lambda: content), range(32))) == {content}
    assert [path.name for path in (cache / "kernels").iterdir()] == ["key"]
