"""The `ntp` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import dataclasses
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ntp.config.errors import UsageError

_TRAIN_EPILOG = """\
examples:
  ntp train layout.replicas=2 layout.tp=8 data.path=book.txt train.steps=200
  ntp train model.name=HuggingFaceTB/SmolLM2-135M data.path=docs.jsonl optim.lr=1e-4
  ntp train 'faults.inject=[{kind: kill, worker: 3, step: 20}]'
  torchrun --nproc-per-node 16 -m ntp train layout.tp=8

docs/settings.md lists every setting; so does --settings, with the values that would be used.
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="ntp", description="An elastic runtime for nonuniform tensor-parallel training."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    train = commands.add_parser(
        "train",
        help="train a language model",
        description="Train a language model, and keep going when workers are lost.",
        epilog=_TRAIN_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    train.add_argument("--settings", action="store_true", help="print the settings, and stop")
    train.add_argument("--json", action="store_true", help="print them as JSON")
    train.set_defaults(command=_train)
    export = commands.add_parser(
        "export",
        help="write a run's latest checkpoint as safetensors",
        description="Write a run's latest whole checkpoint as from_pretrained loads it.",
    )
    export.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
    export.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    export.add_argument("--json", action="store_true", help="print the result as JSON")
    export.set_defaults(command=_export)
    arguments = parser.parse_args(argv)
    try:
        arguments.command(arguments)
    except UsageError as error:
        print(f"ntp: error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _train(arguments: argparse.Namespace) -> None:
    if arguments.settings or arguments.json:
        return _print_settings(arguments.overrides, arguments.json)
    from ntp.job.worker import run_with
    from ntp.recipe.trainer import Recipe

    recipe = Recipe()
    run_with(recipe.train, lambda: recipe.configure(arguments.overrides))


def _export(arguments: argparse.Namespace) -> None:
    from ntp.state.export import export

    def warn(message: str) -> None:
        print(f"ntp: warning: {message}", file=sys.stderr)

    result = export(arguments.run, arguments.out, warn)
    line = f"wrote the weights after {result['step']} steps to {result['dir']}"
    print(json.dumps(result) if arguments.json else line)


def _print_settings(overrides: list[str], as_json: bool) -> None:
    import yaml

    from ntp.config.loading import load
    from ntp.recipe.settings import TrainConfig

    settings = dataclasses.asdict(load(TrainConfig, overrides, "train"))
    print(json.dumps(settings) if as_json else yaml.safe_dump(settings, sort_keys=False).rstrip())
