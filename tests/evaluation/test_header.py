import ctypes
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from agents import EVERY_ACTION, FLAT_OBSERVATION, new_agent, random_mask
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from small_runs import train

import puffer_train as pt
from puffer_train.cli.main import main

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs GCC")

WARNINGS = """-Wall -Wextra -pedantic -Werror -Wconversion -Wsign-conversion -Wdouble-promotion
    -Wfloat-conversion -Wfloat-equal -Wshadow -Wundef -Wvla -Wcast-qual -Wcast-align -Wpadded
    -Wunused-macros -Wnull-dereference -Wmissing-declarations -Wtrigraphs""".split()  # noqa: SIM905
C = ["gcc", "-xc", "-std=c99", *WARNINGS, "-Wunsuffixed-float-constants", "-Wc++-compat"]
C += ["-Wstrict-prototypes", "-Wdeclaration-after-statement", "-Wbad-function-cast"]
CXX = ["g++", "-xc++", "-std=c++11", *WARNINGS, "-Wold-style-cast", "-Wuseless-cast"]
CXX += ["-Wzero-as-null-pointer-constant"]
VECTOR = Box(-3, 3, (4,))

LIBRARY = """#include "agent.h"
int step(const float*, const unsigned char*, float*, float*, int);
int step(const float* seen, const unsigned char* mask, float* action, float* outputs, int begins) {
  static agent_state state;
  if (begins) agent_reset(&state);
  return agent_act(&state, seen, mask, action, outputs);
}
"""


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Compiled:
    """It traps on an index beyond an array, and on a float that does not fit its int."""

    def __init__(self, agent, folder):
        self.result = pt.export(agent, folder / "agent.h")
        (folder / "library.c").write_text(LIBRARY)
        checks = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
        run(folder, *C, *checks, "-O1", "-shared", "-fPIC", "library.c", "-o", "library.so", "-lm")
        self._step = ctypes.CDLL(str(folder / "library.so")).step
        forms = self.result.outputs.values()
        self.action, self.outputs = (np.zeros(form["shape"], np.float32) for form in forms)

    def step(self, observation, mask=None, begins=False):
        arrays = np.float32(observation), mask if mask is None else np.uint8(mask)
        arrays += (self.action, self.outputs)
        return self._step(*(x if x is None else x.ctypes for x in arrays), int(begins))


def floats(value):
    """The documented layout: the parts in order, each row by row, with no mask among them."""
    if isinstance(value, dict):
        value = tuple(part for key, part in value.items() if key != "action_mask")
    if isinstance(value, tuple):
        return np.concatenate([floats(part) for part in value])
    return np.ravel(value).astype(np.float64)


ONE_SIDED = Box(
    np.array([-np.inf, 2, -np.inf, 0.1]), np.array([np.inf, np.inf, -1, 0.3]), None, float
)
EMBEDDED = Tuple([Discrete(1500, start=7), VECTOR, Discrete(3), MultiDiscrete([900, 800])])


@pytest.mark.parametrize(
    ("observations", "actions", "cell", "width", "scaling"),
    [
        (FLAT_OBSERVATION, EVERY_ACTION, "mingru", 64, "standard"),
        (VECTOR, ONE_SIDED, "mlp", 32, "range"),
        (VECTOR, Discrete(5, start=-2), "gated_delta", 40, "standard"),
        (EMBEDDED, MultiDiscrete([[2, 3], [3, 1]]), "mingru", 21, None),
        (Discrete(6), Box(-2, 2, ()), "mlp", 5, "range"),
    ],
)
def test_it_acts_as_the_agent_does(tmp_path, observations, actions, cell, width, scaling):
    agent = new_agent(
        observations, actions, cell=cell, hidden_size=width, normalize_observations=scaling
    )
    compiled, rng, seen = Compiled(agent, tmp_path), np.random.default_rng(0), set()
    observations.seed(0)
    state = None
    for step in range(1000):
        observation, begins = observations.sample(), step in (0, 700)
        mask = random_mask(agent, rng) if step % 2 and agent.spaces.layout.heads else None
        if isinstance(observation, dict):
            del observation["action_mask"]
        state = None if begins else state
        out, _ = agent.outputs(observation, state)
        action, state = agent.act(observation, state, greedy=True, mask=mask)
        assert compiled.step(floats(observation), mask, begins) == 0
        expected = np.concatenate([x for x in (out.logits, out.mean) if x is not None])
        units = np.append(np.ones(agent.spaces.layout.logits), agent.spaces.center_and_radius[1])
        assert (abs(compiled.outputs - expected) / units).max() < 1e-5
        np.testing.assert_allclose(compiled.action, floats(action), rtol=0, atol=1e-5)
        seen.add(str(action))
    assert len(seen) > 2


def test_it_holds_the_module_as_it_has_been_edited(tmp_path):
    agent = new_agent(Discrete(4), Discrete(3))
    with torch.no_grad():
        agent.policy.network.decoder.weight.data = -agent.policy.network.decoder.weight
        agent.policy.scaler.center += 0.25
    compiled = Compiled(agent, tmp_path)
    compiled.step([2], begins=True)
    np.testing.assert_allclose(compiled.outputs, agent.outputs(2)[0].logits, atol=1e-5)


def test_bad_input_is_reported_and_changes_nothing(tmp_path):
    agent = new_agent(Tuple([Box(-1, 1, (1,)), Discrete(3, start=1)]), MultiDiscrete([2, 2]))
    compiled = Compiled(agent, tmp_path)
    assert compiled.step([0.5, 3], begins=True) == 0
    before = compiled.outputs.copy()
    for bad in ([np.nan, 1], [-np.inf, 1], [0, 0], [0, 4], [0, 1.5], [0, np.nan], [0, 1e30]):
        assert compiled.step(bad) == 1
    assert compiled.step([0, 1], [1, 1, 0, 0]) == 2
    assert np.array_equal(compiled.outputs, before)
    assert compiled.step([3e38, 1], [0, 255, 2, 0]) == 0 and compiled.action.tolist() == [1, 0]
    _, state = agent.act(([0.5], 3))
    np.testing.assert_allclose(
        compiled.outputs, agent.outputs(([3e38], 1), state)[0].logits, atol=1e-5
    )


def calling(*prefixes, name):
    """A function that sums what each agent makes of an observation of ones."""
    lines = [f"float {name}(void);", f"float {name}(void) {{ float sum = 0.0f;"]
    for prefix in prefixes:
        big = prefix.upper()
        lines.append(f"""{{
          {prefix}_state state; float observation[{big}_FEATURES], action[{big}_ACTIONS];
          for (int i = 0; i < {big}_FEATURES; ++i) observation[i] = 1.0f;
          {prefix}_reset(&state);
          if ({prefix}_act(&state, observation, NULL, action, NULL) == {big}_OK) sum += action[0];
        }}""")
    return "\n".join([*lines, "return sum; }\n"])


@pytest.mark.parametrize("compiler", [[*C, "-O2"], [*CXX, "-Os"]], ids=["C", "C++"])
def test_several_share_a_program_and_its_files(tmp_path, compiler):
    cells, total = {"arm": "mingru", "arm_state": "mlp", "Leg": "gated_delta"}, 0
    for stem, cell in cells.items():
        agent = new_agent(VECTOR, Box(-9, 9, (1,)), cell=cell, hidden_size=20)
        pt.export(agent, tmp_path / f"{stem}.h")
        total += agent.act(np.ones(4), greedy=True)[0][0] * (2 if stem == "arm" else 1)
    includes = (
        "".join(f'#include "{stem}.h"\n' for stem in [*cells, *cells]) + "#include <stdio.h>\n"
    )
    (tmp_path / "one.c").write_text(includes + calling(*cells, name="one"))
    main = (
        "float one(void);\nint main(void) { const float sum = one() + two();"
        "return fwrite(&sum, sizeof sum, 1, stdout) != 1; }\n"
    )
    (tmp_path / "two.c").write_text(includes + calling("arm", name="two") + main)
    run(tmp_path, *compiler, "one.c", "two.c", "-o", "program", "-lm")
    printed = subprocess.run(tmp_path / "program", capture_output=True, check=True).stdout
    assert np.frombuffer(printed, np.float32)[0] == pytest.approx(total, abs=1e-4)


def test_two_agents_of_one_name_do_not_compile_as_one(tmp_path):
    for name, cell in (("a-b.h", "mingru"), ("a_b.h", "mlp")):
        pt.export(new_agent(VECTOR, Discrete(2), cell=cell), tmp_path / name)
    (tmp_path / "both.c").write_text('#include "a-b.h"\n#include "a_b.h"\n')
    with pytest.raises(AssertionError, match="same prefix"):
        run(tmp_path, "gcc", "-fsyntax-only", "both.c")


@pytest.mark.parametrize("cell", ["mingru", "gated_delta"])
def test_it_needs_little_stack_no_memory_of_its_own_and_no_library_but_maths(tmp_path, cell):
    agent = new_agent(Box(-1, 1, (300,)), Discrete(300), cell=cell, hidden_size=64, num_layers=1)
    pt.export(agent, tmp_path / "agent.h")
    (tmp_path / "library.c").write_text(LIBRARY)
    run(tmp_path, *C, "-Os", "-fno-stack-protector", "-fstack-usage", "-c", "library.c")
    frames = [line.split("\t") for line in (tmp_path / "library.su").read_text().splitlines()]
    assert sum(int(size) for _, size, _ in frames) < 1536
    symbols = [line.split()[-2:] for line in run(tmp_path, "nm", "library.o").splitlines()]
    assert [name[:5] for kind, name in symbols if kind in "bBdDC"] == ["state"]
    # A compiler may call memset and memcpy in any program, even a freestanding one.
    maths = {
        "expf",
        "log1pf",
        "sqrtf",
        "floorf",
        "rintf",
        "memset",
        "memcpy",
        "_GLOBAL_OFFSET_TABLE_",
    }
    assert {name for kind, name in symbols if kind == "U"} <= maths
    assert re.findall("#include.*", (tmp_path / "agent.h").read_text()) == ["#include <math.h>"]


@pytest.mark.parametrize(
    ("stem", "prefix"),
    [
        ("my-agent.v2", "my_agent_v2"),
        ("2048", "agent_2048"),
        ("__int", "int"),
        ("мозг", "agent"),
        ("AGENT_agent_DIGEST", "AGENT_agent_DIGEST"),
        ('x"\n#error \\1', "x_error_1"),
    ],
)
def test_any_file_name_gives_a_prefix(tmp_path, caplog, stem, prefix):
    result = pt.export(new_agent(VECTOR, Discrete(2), hidden_size=4), tmp_path / f"{stem}.h")
    assert result.prefix == prefix and (f"{prefix}_," in caplog.text) == (prefix != stem)
    shutil.move(result.path, tmp_path / "moved.h")
    source = '#include <stddef.h>\n#include "moved.h"\n' + calling(prefix, name="call")
    (tmp_path / "call.c").write_text(source)
    run(tmp_path, *C, "-fsyntax-only", "call.c")


def test_no_text_of_the_users_becomes_code(tmp_path):
    def code(keys, name):
        spaces = [Dict([(key, space) for key in keys]) for space in (VECTOR, Discrete(2))]
        agent = new_agent(*spaces, hidden_size=4)
        agent.config = agent.config.replace({"base.env_name": name, "env.note": name})
        pt.export(agent, tmp_path / "agent.h")
        return run(tmp_path, "gcc", "-std=c99", "-Wall", "-Werror", "-E", "-P", "agent.h")

    keys = ["*/ int evil; /*", "a\n#error b\r#error", "c\\", "d??/", "// @cell", "é\u202e\0"]
    assert code(keys, "gym:*/int evil;/*\\") == code("abcdef", "cartpole")


def own(space, hidden):
    return torch.nn.Linear(4, hidden)


def changed(change):
    agent = new_agent(VECTOR, Discrete(2))
    with torch.no_grad():
        change(agent.policy.network)
    return agent


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: new_agent(Box(0, 255, (16, 16), np.uint8), Discrete(2)), "images"),
        (lambda: new_agent(VECTOR, Discrete(2), encoder=own), "your own encoder"),
        (lambda: new_agent(VECTOR, Dict(a=Discrete(2, start=2**24))), r"action\['a'\] has choices"),
        (lambda: changed(lambda net: net.register_forward_hook(print)), "network has a hook"),
        (lambda: changed(lambda net: net.layers.pop(1)), "layers.1 has been replaced"),
        (lambda: changed(lambda net: net.double()), "is float64"),
        (lambda: changed(lambda net: net.decoder.weight.log_()), "decoder.weight is not finite"),
    ],
)
def test_what_a_header_cannot_hold_is_refused_with_the_cause(tmp_path, make, words):
    with pytest.raises(pt.UsageError, match=words):
        pt.export(make(), tmp_path / "agent.h")
    assert not any(tmp_path.iterdir())


def test_the_command_says_where_each_part_lies(tmp_path, capfd):
    train(tmp_path, 2)
    assert main(["export", str(tmp_path), str(tmp_path / "agent.h"), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["prefix"], result["inputs"]["observation"]["shape"]) == ("agent", [118])
    assert main(["export", str(tmp_path), str(tmp_path / "agent.h"), "--outputs"]) == 2

    result = pt.export(new_agent(FLAT_OBSERVATION, EVERY_ACTION), tmp_path / "agent.h")
    assert result.inputs["observation"]["parts"]["observation.nested.1"] == [5, 8]
    assert result.inputs["mask"]["parts"]["action.nested.1"] == [7, 15]
    assert result.outputs["action"]["parts"]["action.nested.1"] == [5, 7]
    assert result.outputs["outputs"]["parts"]["action.whole"] == [17, 18]


def test_the_examples_on_the_shipping_page_work(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    acting, source, spaces, _ = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    train("runs/cartpole", 1, env="cartpole")
    exec(acting, {})
    assert capsys.readouterr().out.startswith("[0.")

    names = {"Dict": Dict, "Tuple": Tuple, "Box": Box, "Discrete": Discrete}
    exec(spaces, names)
    agent = new_agent(names["observations"], names["actions"])
    compiled = Compiled(agent, tmp_path)
    compiled.step([4, 0.5, -0.25], [1, 0, 0], begins=True)
    out, _ = agent.outputs({"gear": 4, "position": [0.5, -0.25]})
    np.testing.assert_allclose(compiled.outputs, [*out.logits, *out.mean], atol=1e-3)
    np.testing.assert_allclose(compiled.action, [*out.mean.clip(0, 100), -1], atol=1e-3)
    (tmp_path / "page.c").write_text(source)
    run(tmp_path, "gcc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "page.c")
