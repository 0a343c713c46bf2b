"""A program written against a release keeps working: promised.txt lists what it may rely on."""

import ast
import functools
import importlib
import inspect
import re

import public_api
import pytest

CALL = re.compile(r"([^(]+)\((.*)\)")


def signature(parameters):
    """The signature that this text spells, with each default as its source."""
    function = ast.parse(f"lambda {parameters}: None", mode="eval")
    for defaults in (function.body.args.defaults, function.body.args.kw_defaults):
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    return inspect.signature(eval(compile(ast.fix_missing_locations(function), "signature", "eval")))


def accepts_every_call(old, new):
    """Whether each call that fits the parameters ``old`` means the same to ``new``."""
    old, new = signature(old), signature(new)
    kinds = inspect.Parameter
    stars = {p.kind for p in old.parameters.values()} & {kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD}
    if not stars <= {p.kind for p in new.parameters.values()}:
        return False
    named = [p for p in old.parameters.values() if p.kind not in stars]
    required = [p for p in named if p.default is p.empty]
    by_position, by_name = (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD), (kinds.POSITIONAL_ONLY,)
    for given, positional in [(named, by_position), (named, by_name), (required, by_position)]:
        args = [p.name for p in given if p.kind in positional]
        kwargs = {p.name: p.name for p in given if p.kind not in positional}
        try:
            before, after = old.bind(*args, **kwargs), new.bind(*args, **kwargs)
        except TypeError:
            return False
        before.apply_defaults()
        after.apply_defaults()
        if any(after.arguments.get(p.name) != before.arguments[p.name] for p in named):
            return False
    return True


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a, b=1", "a, b=1, *, c=None", True),
        ("a, *, b=1", "a, b=1", True),
        ("a, b", "a, b=2", True),
        ("*, a=1, b=2", "*, b=2, a=1", True),
        ("a, **options", "a, *, b=1, **options", True),
        ("a, b=1", "a", False),
        ("a, b=1", "a, c=1", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, b", False),
        ("a, b=1", "a, *, b=1", False),
        ("a, b=1", "a, /, b=1", False),
        ("a, b=1", "a, c=0, b=1", False),
        ("a", "a, *, b", False),
        ("a, **options", "a", False),
    ],
)
def test_what_counts_as_a_break(old, new, expected):
    assert accepts_every_call(old, new) is expected


def test_every_promise_is_kept():
    current = set(public_api.entries())
    calls = dict(match.groups() for match in map(CALL.fullmatch, current) if match)

    def is_kept(line):
        if match := CALL.fullmatch(line):
            return match[1] in calls and accepts_every_call(match[2], calls[match[1]])
        return line in current or line in calls

    assert [line for line in public_api.promised() if not is_kept(line)] == []


def test_nothing_becomes_public_by_accident():
    new = sorted(set(public_api.entries()) - set(public_api.promised()))
    assert new == [], "Make these private, or promise them for good with: python scripts/public_api.py"


def test_the_source_that_is_read_is_the_code_that_runs():
    for module, items in public_api.exported().items():
        assert sorted(importlib.import_module(module).__all__) == sorted(item.name for item in items)
        for item in items:
            methods = [name for name, member in public_api.members(item).items() if member.is_function]
            for path in [[item.name], *([item.name, name] for name in methods)]:
                assert callable(functools.reduce(getattr, path, importlib.import_module(module))), path


def test_all_that_is_public_has_a_docstring():
    owners = [*(item for items in public_api.exported().values() for item in items), *public_api.returned()]
    methods = [
        member
        for owner in owners
        for name, member in public_api.members(owner).items()
        if name[0] != "_" and (member.is_function or "property" in member.labels)
    ]
    assert sorted({item.canonical_path for item in [*owners, *methods] if not item.docstring}) == []
