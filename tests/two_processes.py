"""Started by torchrun from test_distributed.py. Each rank notes what it saw, then rank 1 dies."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
from small_runs import STEPS, Counter, small, train, train_until

import puffer_train as pt
from puffer_train.cli.main import main

ENGINES = ("reference", "ops", "auto")
# One update on all the rows, so that any number of processes takes the same minibatch.
ONE_UPDATE = {"train__minibatch_size": STEPS, "vec__max_episode_steps": 3}


class Bias(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor(100.0 * start))

    def forward(self, batch, outputs, ppo):
        return ppo + self.bias


def play(root, rank):
    seen = {}
    for engine in ENGINES:
        train(root / f"update-{engine}", 1, base__engine=engine, **ONE_UPDATE)
        with pt.Trainer(small(None, 50, base__engine=engine), run_folder=False) as trainer:
            trainer.run()
            torch.save(trainer.policy.state_dict(), root / f"weights-{engine}-{rank}.pt")

    train(root / "whole")
    with pt.Trainer(small(root / "parts")) as trainer:
        for metrics in trainer:
            if metrics["step"] == 2 * STEPS:
                break
    pt.Trainer.resume(root / "parts").run()
    pt.Trainer.resume(root / "from-one").run()
    with pt.Trainer(small(root / "to-one", train__learning_rate=0)) as trainer:
        train_until(trainer, 2)

    def stop(steps):
        if rank == 1 and steps == 6:
            signal.raise_signal(signal.SIGTERM)

    config = small(root / "stopped", 10**6, env=None)
    with pt.Trainer(config, lambda: Counter(pay=1.0 + rank, on_step=stop)) as trainer:
        seen["stopped"] = trainer.run(reraise=False).to_dict()

    # Rewards vary in rank 1 alone, and episodes terminate in rank 0 alone or nowhere.
    for name, length in {"endless": 1000, "ending": 1000 if rank else 2}.items():
        pays = itertools.count(1, rank)
        config = small(None, 2, env=None, train__gamma="auto", vec__max_episode_steps=3)
        with pt.Trainer(config, lambda: Counter(length, next(pays)), run_folder=False) as trainer:  # noqa: B023
            trainer.run()
            seen[name] = trainer.config.train.center_rewards
    evaluated = {"eval__every_steps": 2 * STEPS, "eval__episodes": 4, "eval__target": 3}
    config = small(root / "evaluated", env=None, **evaluated)
    with pt.Trainer(config, Counter, loss=(loss := Bias(rank))) as trainer:
        seen["evaluated"] = [trainer.run()[key] for key in ("steps", "eval_return")]
        seen["bias"] = loss.bias.item()
    for name, changes in {"taken": {}, "uneven": {"vec__total_agents": 7}}.items():
        try:
            train(root / "whole", **changes)
        except pt.UsageError as error:
            seen[name] = str(error)
    (root / f"seen-{rank}.json").write_text(json.dumps(seen))


def dying():
    def die(steps):
        if os.environ["RANK"] == "1" and steps == 10:
            signal.raise_signal(signal.SIGKILL)

    return Counter(on_step=die)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    play(root, int(os.environ["RANK"]))
    config = small(root / "killed", 10**6, env="two_processes:dying", base__checkpoint_seconds=0)
    ini = root / f"killed-{os.environ['RANK']}.ini"
    ini.write_text(config.to_ini())
    sys.exit(main(["train", "--config", str(ini)]))
