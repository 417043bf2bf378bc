"""A protocol and a metric state their own facts, so that no other code needs to know a new one."""

import ast
from functools import cache
from pathlib import Path

import pytest

import migload
from migload.scenario import protocols, slo

PACKAGE = Path(migload.__file__).parent


@cache
def nodes_of(source):
    kinds = ast.Compare | ast.MatchValue | ast.For | ast.comprehension
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


def lines_that_test(source, names, constants=()):
    """Where `source` compares with one of `names`, matches it, or goes through a list that holds it."""

    def is_name(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(is_name, node.elts))
        if isinstance(node, ast.Constant):
            return node.value in names
        return getattr(node, "id", getattr(node, "attr", None)) in constants

    def subjects(node):
        match node:
            case ast.Compare():
                return [node.left, *node.comparators]
            case ast.MatchValue():
                return [node.value]
            case ast.For() | ast.comprehension():
                return [node.iter]
        return []

    return [one.lineno for node in nodes_of(source) for one in subjects(node) if is_name(one)]


def places_that_test(names, table, folder=None):
    constants = [key for key, value in vars(table).items() if isinstance(value, str) and value in names]
    files = [f for f in PACKAGE.rglob("*.py") if f != Path(table.__file__) and folder not in f.parents]
    return [
        f"{file.relative_to(PACKAGE)}:{line}"
        for file in files
        # The default may be told from the others, since a file need not name it.
        for line in lines_that_test(file.read_text(), names, set(constants) - {"DEFAULT_PROTOCOL"})
    ]


@pytest.mark.parametrize("name", protocols.PROTOCOLS)
def test_no_code_outside_its_folder_tests_a_protocols_name(name):
    assert places_that_test([name], protocols, PACKAGE / "load" / "protocols" / name) == []


def test_no_code_tests_a_metrics_name():
    # The readers compare the headers of users' tables, which may be any word.
    assert places_that_test(list(slo.METRICS), slo, PACKAGE / "readers") == []


@pytest.mark.parametrize(
    "source",
    [
        "a == 'x'",
        "'x' not in a",
        "a != {'x'}",
        "(a, b) == (1, X)",
        "a == table.X",
        "[a for a in ('x', 'y')]",
        "match a:\n case 'x': pass",
    ],
)
def test_each_way_of_testing_a_name_is_found(source):
    assert lines_that_test(source, ["x"], ["X"])
    assert not lines_that_test(source, ["z"], ["Z"])
