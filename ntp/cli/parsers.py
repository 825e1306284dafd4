"""What the commands' parsers share."""

import argparse
from typing import Any


def add_command(
    commands: Any, name: str, purpose: str, epilog: str | None = None
) -> argparse.ArgumentParser:
    """An `epilog` keeps its lines."""
    formatter = argparse.RawDescriptionHelpFormatter if epilog else argparse.HelpFormatter
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, description=description, epilog=epilog, formatter_class=formatter
    )
    return parser
