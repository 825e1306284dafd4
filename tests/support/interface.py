"""Lists what a program may rely on. Run as a script, it prints what a release stores of itself."""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from pathlib import Path
from unittest import mock

import ntp
from ntp.cli.main import main

RUN = Path(__file__).parents[1] / "stored/format-1"


def interface():
    """By name, the facts that a later release must keep. It may add names, and facts to a name."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main([])
    found = dict(_arguments("ntp", parse.call_args.args[0]))
    for name in ntp.__all__:
        found |= _members(f"ntp.{name}", getattr(ntp, name))
    for key, default in _leaves("setting ", _printed("train", "--settings", "--json")):
        found[key] = [f"default {default!r}"]
    return found | {key: [] for key, _ in _leaves("report ", _printed("report", RUN, "--json"))}


def _printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, words)))
    return json.loads(output.getvalue())


def _leaves(prefix, tree):
    for key, value in tree.items():
        value = value[0] if key == "incidents" else value
        if isinstance(value, dict) and value:
            yield from _leaves(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value


def _arguments(command, parser):
    for position, action in enumerate(parser._get_positional_actions()):
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from _arguments(f"{command} {name}", subparser)
        else:
            yield f"{command} ${position + 1}", _facts(action)
    for action in parser._get_optional_actions():
        yield from ((f"{command} {flag}", _facts(action)) for flag in action.option_strings)


def _facts(action):
    """Not its default, which a command may fill in after parsing."""
    facts = [f"nargs {action.nargs}", *(f"choice {choice}" for choice in action.choices or ())]
    return facts + ["optional"] * (not action.required)


def _members(name, value):
    yield name, []
    if inspect.isclass(value):
        for member in dir(value):
            if not member.startswith("_"):
                yield from _members(f"{name}.{member}", getattr(value, member))
    # Of the other classes, such as Job, users make none.
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        for position, (key, given) in enumerate(inspect.signature(value).parameters.items()):
            facts = [f"position {position}"] * (given.kind is given.POSITIONAL_OR_KEYWORD)
            facts += [f"default {given.default!r}"] * (given.default is not given.empty)
            yield f"{name}({key})", facts


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in interface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
