"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from typing import Any

Command = Callable[[argparse.Namespace], None]
USUAL = "default: %(default)s"


def add_command(
    commands: Any, name: str, run: Command, purpose: str, epilog: str | None = None
) -> argparse.ArgumentParser:
    """Returns the parser of a new subcommand. An `epilog` keeps its line breaks."""
    formatter = argparse.RawDescriptionHelpFormatter if epilog else argparse.HelpFormatter
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser = commands.add_parser(
        name, help=purpose, description=description, epilog=epilog, formatter_class=formatter
    )
    parser.set_defaults(command=run, name=name)
    return parser


def add_address(parser: argparse.ArgumentParser, port: int, caution: str) -> None:
    """The options of a command that listens."""
    host = f"the address to listen on ({USUAL}). {caution}"
    parser.add_argument("--host", default="127.0.0.1", help=host)
    parser.add_argument("--port", type=int, default=port, help=f"0 for any ({USUAL})")
    parser.add_argument("--json", action="store_true", help="print the address as JSON")
