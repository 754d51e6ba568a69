"""Config files as people save them, and as no one should."""

import codecs
import contextlib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puffer_train.config import Config, ini, load_config, parse_config
from puffer_train.config.sections import KEYS
from puffer_train.core.errors import UsageError

CLEAN = """[base]
env_name = breakout
run_dir = mes études/run 1
[env]
frameskip = 3
[policy]
cell = mlp
[train]
gamma = 0.875
vtrace = true
total_timesteps = 20000
"""
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def each_value(change):
    parts = (line.partition(" = ") for line in CLEAN.splitlines())
    return "\n".join(change(key, value) if equals else key for key, equals, value in parts)


VARIANTS = {
    "clean": CLEAN.encode(),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-16, big-endian with no mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "UTF-32 with no mark": CLEAN.encode("utf-32-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "upper case": CLEAN.upper().replace("MES ÉTUDES/RUN", "mes études/run").encode(),
    "indents": each_value(lambda key, value: f"{' ' * len(key)}\t{key} = {value}  ").encode(),
    "colons": each_value(lambda key, value: f"{key}: {value}").encode(),
    "dashes": each_value(lambda key, value: f"{key.replace('_', '-')}={value}").encode(),
    "quotes": each_value(lambda key, value: f'{key} = "{value}"').encode(),
    "curly quotes": each_value(lambda key, value: f"{key} = “{value}”").encode(),
    "comments": each_value(lambda key, value: f"; no\n{key} = {value} # it's = 1").encode(),
    "quotes, then a comment": each_value(lambda key, value: f"{key} = '{value}' ; 'a'").encode(),
    "yes": CLEAN.replace("true", "yes").encode(),
    "on": CLEAN.replace("true", "On").encode(),
    "grouped digits": CLEAN.replace("20000", "20_000").encode(),
    "exponent": CLEAN.replace("20000", "2E4").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_files_result(tmp_path, variant):
    (tmp_path / "a.ini").write_bytes(VARIANTS[variant])
    expected = {
        "base.run_dir": f"{tmp_path}/mes études/run 1",
        "env.frameskip": 3,
        "policy.cell": "mlp",
        "train.gamma": 0.875,
        "train.vtrace": True,
        "train.total_timesteps": 20_000,
    }
    assert load_config(tmp_path / "a.ini") == load_config("breakout", expected)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["é", "ÉÈ", "½×²", "año", "Ångström", "€"])
def test_the_shortest_file_keeps_its_letters(tmp_path, encoding, word):
    (tmp_path / "a.ini").write_bytes(f"[env]\np={word}".encode(encoding))
    assert load_config(tmp_path / "a.ini").env == {"p": word}


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge.ini").open("wb") as file:
        file.truncate(10**10)
    tracemalloc.start()
    with pytest.raises(UsageError, match="over 1 MB"):
        load_config(tmp_path / "huge.ini")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * ini.MAX_BYTES


@pytest.mark.parametrize("filler", ["9", "[", "1,", "1_", "' ", " ", "\x1b[31m", "-", "a."])
def test_a_very_long_value_is_read_or_refused_in_a_short_line(filler):
    for start in ("[train]\ngamma = ", "[env]\nkey = ", "[env]\nkey = ["):
        try:
            parse_config(start + filler * (900_000 // len(filler)) + "x")
        except UsageError as error:
            assert len(str(error)) < 300
            assert "\x1b" not in str(error)
        else:
            assert start.startswith("[env]")


lines = st.one_of(
    st.sampled_from(["[base]", "[train]", "[env]", "[vec.cpu]", "[sweep.train.gamma]", "[rnn]"]),
    st.builds(
        "{} = {}".format,
        st.sampled_from([name.split(".")[1] for name in KEYS] + ["min", "num_envs", "beta1"]),
        st.text(max_size=8) | st.floats() | st.integers() | st.sampled_from(["auto", "a.h", "~x"]),
    ),
)


@seeded
@given(st.binary(max_size=40) | st.lists(lines, max_size=6).map(lambda x: "\n".join(x).encode()))
def test_any_bytes_give_a_config_or_a_usage_error(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "any.ini"
    file.write_bytes(data)
    with contextlib.suppress(UsageError):
        config = load_config(file)
        assert parse_config(config.to_ini()) == config


awkward_text = st.text("ab1.,#;'\"“” \t\n\\[=é", max_size=8) | st.sampled_from(
    ["none", "on", "1e3"]
)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | awkward_text
scalars |= st.floats(-1e30, 1e30)
literals = (
    scalars | st.lists(scalars, max_size=3) | st.dictionaries(awkward_text, scalars, max_size=2)
)


@seeded
@given(literals, st.floats(0, 1), st.integers(0, 2**63 - 1), awkward_text)
def test_a_written_config_reads_back_the_same(value, gamma, seed, metric):
    config = Config().replace({"env.key": value, "train.cpu.gamma": gamma, "base.seed": seed})
    with contextlib.suppress(UsageError):
        config = config.replace({"sweep.metric": metric})
    again = parse_config(config.to_ini())
    assert again == config
    assert type(again.env["key"]) is type(value)
