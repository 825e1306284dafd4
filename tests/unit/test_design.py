"""The design page is a guide to the code, so what it names must exist."""

import ast
import re

from tests.support.launching import ROOT

PAGE = (ROOT / "docs/design.md").read_text()


def classes():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "ntp").rglob("*.py"))
    return [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]


def test_its_methods_and_files_exist():
    methods = {f"{c.name}.{getattr(node, 'name', '')}" for c in classes() for node in c.body}
    named = set(re.findall(r"\b[A-Z]\w+\.[a-z_]+\b", PAGE))
    assert len(named) > 20 and named <= methods
    for path in re.findall(r"`(\w+/[\w/.]+)`", PAGE):
        assert (ROOT / path).exists() or (ROOT / "ntp" / path).exists(), path


def test_no_two_classes_have_one_name():
    names = [node.name for node in classes()]
    assert {name for name in names if names.count(name) > 1} == set()
