"""Lengthen a T-maze as the agent masters it, while [eval] scores it on the longest."""

import puffer_train as pt

LONGEST = 60

settings = {"env.length": LONGEST, "eval.every_steps": 100_000, "eval.target": 0.9}
config = pt.load_config("tmaze", settings | {"train.horizon": 64, "eval.episodes": 256})
with pt.Trainer(config, run_folder=False) as trainer:
    length = 2
    trainer.set("env.length", length)  # evaluation keeps the config's
    for metrics in trainer:
        if (metrics["right"] or 0) > 0.9 and length < LONGEST:
            length = min(LONGEST, length + 1 + length // 2)
            trainer.set("env.length", length)
        trainer.log("length", length)
    summary = trainer.summary()
print(f"steps: {summary.steps}")
print(f"right turns at length {LONGEST}: {summary.eval_right:.2f}")
