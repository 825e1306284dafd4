"""The `ntp` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import atexit
import dataclasses
import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ntp.cli import doctor, experiment, plan, report, simulate
from ntp.cli.parsers import add_address, add_command
from ntp.errors import UsageError
from ntp.terminal import reopen_closed_streams, say

_TRAIN_EPILOG = """\
examples:
  ntp train layout.replicas=2 layout.tp=8 data.path=book.txt train.steps=200
  ntp train layout.stages=2 layout.tp=4 train.micro_batch=1
  ntp train model.name=HuggingFaceTB/SmolLM2-135M data.path=docs.jsonl optim.lr=1e-4
  ntp train 'faults.inject=[{kind: kill, worker: 3, step: 20}]'
  torchrun --nproc-per-node 16 -m ntp train layout.tp=8

docs/settings.md lists every setting; so does --settings, with the values that would be used.
"""


def main(argv: Sequence[str] | None = None) -> None:
    reopen_closed_streams()
    parser = argparse.ArgumentParser(
        prog="ntp", description="An elastic runtime for nonuniform tensor-parallel training."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    purpose = "train a language model, and keep going when workers are lost"
    train = add_command(commands, "train", _train, purpose, _TRAIN_EPILOG)
    train.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    train.add_argument("--settings", action="store_true", help="print the settings, and stop")
    train.add_argument("--json", action="store_true", help="print them as JSON")
    for name, command, purpose in (
        ("status", _status, "show a running job's step, degrees and workers"),
        ("drain", _request, "take a worker out between two steps; it hands over its units"),
        ("restore", _request, "let a drained, quarantined or lost worker back in"),
        ("export", _export, "write the latest whole checkpoint as from_pretrained loads it"),
    ):
        other = add_command(commands, name, command, purpose)
        other.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
        if command is _request:
            other.add_argument("worker", metavar="WORKER", type=int, help="the worker's id")
        if command is _export:
            other.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
            other.add_argument("--ema", action="store_true", help="the weights' moving average")
        other.add_argument("--json", action="store_true", help="print the result as JSON")
    purpose = "serve a job's store, so that any of its training hosts may die"
    store = add_command(commands, "store", _store, purpose)
    add_address(store, 29600, "Anyone who can reach it can control the job")
    for module in (report, experiment, plan, simulate, doctor):
        module.add_parser(commands)
    arguments = parser.parse_args(argv)
    atexit.register(gc.freeze)  # a last collection of torch's objects would take a second
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except UsageError as error:
        say(f"error: {error}")
        raise SystemExit(2) from None
    except BrokenPipeError:  # as into `head`; Python would flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _train(arguments: argparse.Namespace) -> None:
    if arguments.settings or arguments.json:
        return _print_settings(arguments.overrides, arguments.json)
    from ntp.job.main import run_with
    from ntp.recipe.trainer import Recipe

    recipe = Recipe()
    run_with(recipe.train, lambda: recipe.configure(arguments.overrides))


def _status(arguments: argparse.Namespace) -> None:
    from ntp.cli import operate

    facts = operate.status(arguments.run)
    print(json.dumps(facts) if arguments.json else operate.describe(facts))


def _request(arguments: argparse.Namespace) -> None:
    from ntp.cli import operate

    result = operate.request(arguments.run, arguments.worker, drain=arguments.name == "drain")
    line = f"accepted; ntp status shows when the {arguments.name} has taken effect"
    print(json.dumps(result) if arguments.json else line)


def _store(arguments: argparse.Namespace) -> None:
    from ntp.cli.operate import serve_until_stopped

    serve_until_stopped(arguments.host, arguments.port, arguments.json)


def _export(arguments: argparse.Namespace) -> None:
    from ntp.state.storage.export import export

    where = arguments.run, arguments.out
    result = export(*where, lambda message: say(f"warning: {message}"), arguments.ema)
    line = f"wrote the weights after {result['step']} steps to {result['dir']}"
    print(json.dumps(result) if arguments.json else line)


def _print_settings(overrides: list[str], as_json: bool) -> None:
    import yaml

    from ntp.config.loading import load
    from ntp.recipe.settings import TrainConfig

    settings = dataclasses.asdict(load(TrainConfig, overrides, "train"))
    print(json.dumps(settings) if as_json else yaml.safe_dump(settings, sort_keys=False).rstrip())
