"""What the fused engines do, they do without importing torch, in any of a run's processes."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

# Python imports this first, in workers and in a sweep's jobs too.
WATCH = """
import os, sys, traceback

def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open(os.environ["TORCH_IMPORTS"], "a") as file:
            traceback.print_stack(file=file)

sys.addaudithook(watch)
"""
SMALL = ["--vec.total_agents=8", "--train.horizon=8", "--train.minibatch_size=64"]
SMALL += ["--policy.cell=mingru"]
SMALL += ["--train.total_timesteps=256", "--policy.hidden_size=32", "--vec.num_threads=1"]


class Watched:
    def __init__(self, folder):
        (folder / "sitecustomize.py").write_text(WATCH)
        self.folder, self.log = folder, folder / "imports.txt"
        self.log.touch()

    def python(self, *arguments):
        path = os.pathsep.join([str(self.folder), *sys.path])
        env = os.environ | {"PYTHONPATH": path, "TORCH_IMPORTS": str(self.log)}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def puffer(self, *arguments):
        return self.python("-m", "puffer_train", *arguments, "--json")

    def script(self, text):
        return self.python("-c", textwrap.dedent(text))


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path)


@pytest.mark.parametrize(
    "env", [["breakout"], ["gym:Pendulum-v1", "--vec.num_workers=1"]], ids=["native", "gymnasium"]
)
def test_training_resuming_scoring_and_acting(watched, device, env):
    first = watched.puffer("train", *env, *SMALL, f"--device={device}", "--run-dir=run")
    second = watched.puffer("train", "--resume=run", "--train.total_timesteps=512")
    scored = watched.puffer("eval", "run", "--episodes=2", "--max-steps=9", f"--device={device}")
    assert (first["engine"], first["device"]) == ("fused", str(device))
    assert (first["steps"], second["steps"], scored["episodes"]) == (256, 512, 2)
    assert watched.script("""
        import json, puffer_train as pt
        agent, state = pt.load_agent("run"), None
        for _ in range(3):
            action, state = agent.act(agent.observation_space.sample(), state)
        agent.act_batch([agent.observation_space.sample()] * 2)
        agent.outputs(agent.observation_space.sample())
        pt.export(agent, "agent.h")
        print(json.dumps(bool(agent.action_space.contains(action) and state.any())))
    """)
    assert watched.log.read_text() == ""


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep(watched, device, jobs):
    ranges = "[sweep.train.learning_rate]\ndistribution = uniform\nmin = 0.001\nmax = 0.01\n"
    (watched.folder / "sweep.ini").write_text(f"[base]\nenv_name = cartpole\n{ranges}")
    counts = ["--trials=2", "--leaders=1", "--seeds=1", "--episodes=4", f"--jobs={jobs}"]
    result = watched.puffer("sweep", "--config=sweep.ini", *SMALL, *counts, f"--device={device}")
    assert [trial["state"] for trial in result["trials"]] == ["scored"] * 2
    assert watched.log.read_text() == ""


def test_the_module_brings_torch_in_when_it_is_asked_for(watched, device):
    before, values = watched.script(f"""
        import json, sys, puffer_train as pt
        keys = {{"vec.total_agents": 8, "train.total_timesteps": 10**5, "base.device": "{device}"}}
        with pt.Trainer(pt.load_config("cartpole", keys), run_folder=False) as trainer:
            reports = iter(trainer)
            values, before = [next(reports)["value_mean"]], "torch" in sys.modules
            trainer.set("train.learning_rate", 0)
            trainer.policy.network.decoder.weight.data.zero_()
            print(json.dumps([before, [*values, next(reports)["value_mean"]]]))
    """)
    assert not before and values[0] != 0 and values[1] == 0
    assert "in policy" in watched.log.read_text()


def test_an_environment_that_imports_torch_has_its_own_generator_from_then_on(watched):
    program = """
        import json, gymnasium as gym, puffer_train as pt
        from gymnasium.envs.classic_control import CartPoleEnv
        draws = []

        class Late(CartPoleEnv):
            def step(self, action):
                import torch
                torch.set_default_dtype(torch.float64)
                draws.append(torch.rand(()).item())
                return super().step(action)

        keys = {"vec.total_agents": 4, "vec.num_workers": 0, "train.total_timesteps": 1}
        config = pt.load_config(None, keys | {"base.device": "cpu", "train.horizon": 20})
        pt.Trainer(config, env=Late, run_folder=False).run()
        import torch
        print(json.dumps([draws, str(torch.get_default_dtype())]))
    """
    late, early = watched.script(program), watched.script(f"        import torch\n{program}")
    assert late == early and len(set(late[0])) == 80 and late[1] == "torch.float32"
