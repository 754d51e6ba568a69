"""Train a policy on an environment, or go on with a run."""

import argparse
import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import puffer_train
from puffer_train.backend import devices
from puffer_train.cli import flags, train_group
from puffer_train.cli.flags import program
from puffer_train.core.errors import UsageError
from puffer_train.core.notes import note
from puffer_train.report import Reporter, progress_display
from puffer_train.report.loggers import TensorBoardLogger, WandbLogger
from puffer_train.report.progress import PlainLines
from puffer_train.report.text import count, duration, rounded, shell_path

if TYPE_CHECKING:
    from puffer_train.config import Config
    from puffer_train.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config_arguments(parser)
    parser.add_argument("--env", dest="env_flag", metavar="ENV", help="the same as ENV")
    parser.add_argument("--resume", metavar="RUN", help="go on with a run where it stopped")
    parser.add_argument("--init", metavar="RUN", help="start a new run from a run's weights")
    parser.add_argument("--plain", action="store_true", help="print lines, not the dashboard")
    parser.add_argument("--tensorboard", action="store_true", help="log to RUN/tensorboard")
    flags.add_wandb_arguments(parser)
    train_group.add_arguments(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    if train_group.is_asked_for(args):
        return train_group.run(args, _config(args))
    devices.open_meanwhile(args.device)
    config = _config(args)
    if config and not args.device:
        devices.open_meanwhile(config.base.device)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    loggers = _loggers(args) if is_first_rank else []
    display = progress_display() if is_first_rank and not args.plain else PlainLines()
    with contextlib.closing(display):
        if hasattr(display, "open"):
            display.open()
        # The display comes last, so it is still there to pass on what a closing logger prints.
        with _trainer(args, config, [*loggers, display]) as trainer:
            summary = trainer.run(reraise=False)
            filmed = trainer.config.eval.every_steps and trainer.config.eval.video
            for logger in loggers:
                if isinstance(logger, WandbLogger) and not (summary.stopped_by or filmed):
                    _add_video(logger, trainer)
    if summary.stopped_by:
        args.exit_status = 128 + signal.Signals[summary.stopped_by]
    return summary.to_dict()


def show(result: Mapping[str, Any]) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if isinstance(result.get("runs"), list):
        train_group.show(result)
        return
    outcome = "Stopped after" if result["stopped_by"] else "Trained"
    line = f"{outcome} {count(result['steps'])} steps in {duration(result['seconds'])}"
    print(f"{line} at {count(result['sps'])} steps/s.")
    if evaluated := result.get("best_eval_return") is not None:
        best = f"{rounded(result['best_eval_return'])} at step {count(result['best_eval_step'])}"
        reached = ", which reaches the target" if result["reached_target"] is True else ""
        print(f"eval_return was {rounded(result['eval_return'])}{reached}. Its best was {best}.")
    elif result["episode_return"] is not None:
        print(
            f"episode_return was {rounded(result['episode_return'])} in training, which is not "
            "the final policy's score."
        )
    folder = shell_path(result["run_dir"])
    if result["stopped_by"]:
        print(f"Go on:    {program()} train --resume {folder}")
    else:
        folder += " --best" * evaluated
        print(f"Score it: {program()} eval {folder}")
        print(f"Watch it: {program()} eval {folder} --render terminal")


def _config(args: argparse.Namespace) -> "Config | None":
    """None for a resumed run, which has its own. Mistakes are found before the trainer loads."""
    if args.env and args.env_flag:
        raise UsageError("name the environment once, as ENV or with --env.")
    args.env = args.env or args.env_flag
    if args.resume:
        for flag in ("config", "init", "preset"):
            if getattr(args, flag, None):
                raise UsageError(f"--resume keeps a run's own config and weights: drop --{flag}.")
        return None
    config = flags.config_from(args)
    flags.require_environment(config, "train")
    return config


def _trainer(
    args: argparse.Namespace, config: "Config | None", reporters: list[Reporter]
) -> "Trainer":
    from puffer_train.trainer import Trainer

    if config is not None:
        return Trainer(config, reporters=reporters, init=args.init)
    overrides = {entry.name: entry.value for entry in flags.flag_entries(args)}
    env = overrides.pop("base.env_name", None)
    return Trainer.resume(args.resume, overrides=overrides, env=env, reporters=reporters)


def _loggers(args: argparse.Namespace) -> list[Reporter]:
    loggers: list[Reporter] = [TensorBoardLogger()] if args.tensorboard else []
    if (options := flags.wandb_options_from(args)) is not None:
        loggers.append(WandbLogger(**options))
    return loggers


def _add_video(logger: WandbLogger, trainer: "Trainer") -> None:
    from puffer_train.evaluation.during_training import VIDEO_STEPS

    video = (trainer.run_dir or Path()) / "video.mp4"
    try:
        puffer_train.evaluate(trainer.agent(), episodes=1, max_steps=VIDEO_STEPS, video=video)
    except Exception as error:  # the run itself has succeeded
        note(f"wandb gets no video: {error}")
    else:
        logger.add_video(video)
