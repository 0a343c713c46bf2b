"""Stand-ins for vLLM that its source files define, so that a release can be checked with no kernels.

A stand-in has only the members that its class has in the source, and takes only calls that bind to them.
"""

import ast
import functools
import inspect
import re
import sys
import types
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest

Parameter = inspect.Parameter
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _signature(function):
    args, named = function.args, function.args.posonlyargs + function.args.args
    defaults = [None] * (len(named) - len(args.defaults)) + args.defaults
    groups = [
        (Parameter.POSITIONAL_OR_KEYWORD, zip(named, defaults, strict=True)),
        (Parameter.VAR_POSITIONAL, [(args.vararg, None)]),
        (Parameter.KEYWORD_ONLY, zip(args.kwonlyargs, args.kw_defaults, strict=True)),
        (Parameter.VAR_KEYWORD, [(args.kwarg, None)]),
    ]
    return inspect.Signature(
        [
            Parameter(arg.arg, kind, default=Parameter.empty if default is None else None)
            for kind, pairs in groups
            for arg, default in pairs
            if arg is not None and arg.arg not in ("self", "cls")
        ]
    )


class Source:
    def __init__(self, root):
        self.root, self.bound = root, set()
        files = (file for file in root.rglob("*.py") if "models" not in file.relative_to(root).parts)
        self._texts = {file: file.read_text(encoding="utf-8") for file in sorted(files)}
        self._parse = functools.cache(lambda file: ast.parse(self._texts[file]))
        self.members = functools.cache(self._members)

    def _members(self, name):
        """A class's methods, fields and attributes, with those of its bases in vLLM."""
        found, start = {}, re.compile(rf"^class {name}\b", re.M)
        files = [file for file, text in self._texts.items() if f"class {name}" in text and start.search(text)]
        for file in sorted(files, key=lambda file: len(file.parts))[:1]:
            node = next(x for x in self._parse(file).body if getattr(x, "name", None) == name)
            for base in node.bases:
                found |= self.members(base.id) if isinstance(base, ast.Name) else {}
            stores = (x for x in ast.walk(node) if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store)
            found |= {x.attr: x for x in stores if ast.unparse(x.value) == "self"}
            found |= {x.target.id: x for x in node.body if isinstance(x, ast.AnnAssign)}
            found |= {x.targets[0].id: x for x in node.body if isinstance(x, ast.Assign)}
            found |= {x.name: x for x in node.body if isinstance(x, _FUNCTIONS)}
        return found

    def member(self, owner, name):
        assert name in self.members(owner), f"vLLM's {owner} has no {name}"
        return self.members(owner)[name]

    def bind(self, owner, name, /, *args, **kwargs):
        self.bound.add(f"{owner}.{name}")
        return _signature(self.member(owner, name)).bind(*args, **kwargs).arguments

    def rpc(self, method, kwargs=None):
        """A call to the workers, one of which passes it on to the model runner in some releases."""
        self.bind("Worker", method, **kwargs or {})
        if method in self.members("GPUModelRunner"):
            self.bind("GPUModelRunner", method, **kwargs or {})

    def build(self, owner, /, *args, **fields):
        """A call to a dataclass, a struct or a typed dict."""
        known = [name for name, node in self.members(owner).items() if isinstance(node, ast.AnnAssign)]
        assert len(args) <= len(known) and fields.keys() <= set(known[len(args) :]), (owner, fields)
        return dict(zip(known, args, strict=False)) | fields

    def object(self, owner, /, **values):
        """An instance. A method's value is what it returns, or a function of its arguments by name."""

        def get(_, name):
            node = self.member(owner, name)
            if not isinstance(node, _FUNCTIONS) or "property" in str(
                list(map(ast.unparse, node.decorator_list))
            ):
                return values[name]

            def call(*args, **kwargs):
                given, value = self.bind(owner, name, *args, **kwargs), values.get(name)
                return value(**given) if isinstance(value, types.FunctionType) else value

            return call

        return type(owner, (), {"__getattr__": get})()

    def json(self, owner, /, **values):
        """An instance as a server sends it."""
        self.build(owner, **values)
        return values

    def module(self, name, **values):
        path = self.root.joinpath(*name.split(".")[1:])
        text = self._texts[path / "__init__.py" if path.is_dir() else path.with_suffix(".py")]
        for key, value in values.items():
            assert isinstance(value, types.ModuleType) or re.search(rf"\b{key}\b", text), f"No {name}.{key}"
        vars(module := types.ModuleType(name)).update(values)
        return module

    def run(self, path):
        """The real module, with mocks for what it imports from the rest of vLLM."""
        text, module = self._texts[self.root / path], types.ModuleType("real")
        others = {name: mock.MagicMock() for name in re.findall(r"^from (vllm\S*) import", text, re.M)}
        with pytest.MonkeyPatch.context() as patch:
            for name, one in (others | {"real": module}).items():
                patch.setitem(sys.modules, name, one)
            exec(text, vars(module))
        return module

    def route(self, method, url, body):
        """Check a request against its handler, and give the strings in that, among them its answer's keys."""
        url = urlsplit(url)
        self.bound.add(url.path)
        handlers = [
            node
            for file, text in self._texts.items()
            if "entrypoints" in file.parts and f'"{url.path}"' in text
            for node in ast.walk(self._parse(file))
            for mark in getattr(node, "decorator_list", ())
            if f".{method.lower()}({url.path!r}" in ast.unparse(mark)
        ]
        assert handlers, f"vLLM has no {method} {url.path}"
        args = {arg.arg: ast.unparse(arg.annotation) for arg in handlers[0].args.args}
        strings = {node.value for node in ast.walk(handlers[0]) if isinstance(node, ast.Constant)}
        in_body = {name for name, kind in args.items() if "Body(" in kind}
        assert parse_qs(url.query).keys() <= args.keys() - in_body, url
        model = self.members(args["request"]) if "request" in args else {}
        assert (body or {}).keys() <= (model.keys() or in_body or strings), (url.path, body)
        return strings
