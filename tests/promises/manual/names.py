"""The names that a text shows, each with its owner, and whether an owner still has a name.

An owner is a package or a class (`jaxrl.llm`), the parameters of a call (`jaxrl.train()`), or a
command that prints names (`jaxrl list ppo`, `jaxrl eval --help`). Only what a user can see is
asked, so this works on any version of jaxrl.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import re

from jaxrl.experiments import cli
from tests.promises.manual.pages import jaxrl_commands

# What the manual means by these names, also where it does not import or define them.
USUAL_NAMES = {
    "jaxrl": "jaxrl",
    "envs": "jaxrl.envs",
    "extend": "jaxrl.extend",
    "llm": "jaxrl.llm",
    "result": "jaxrl.Result",
}


def in_python(source, scope=USUAL_NAMES):
    """The `(owner, name)` of each import, attribute and keyword argument of ours."""
    nodes, scope, found = list(ast.walk(ast.parse(source))), dict(scope), set()

    def follow(owner, names):
        for name in names:
            if not owner or not _holds_names(owner):
                return None
            found.add((owner, name))
            owner = f"{owner}.{name}"
        return owner

    def path_of(node):
        if isinstance(node, ast.Attribute):
            return follow(path_of(node.value), [node.attr])
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    for node in (x for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            root, *rest = ".".join(filter(None, [getattr(node, "module", ""), alias.name])).split(
                "."
            )
            scope[alias.asname or alias.name] = follow(root, rest) if root == "jaxrl" else None
    for node in nodes:
        path_of(node)
        if isinstance(node, ast.Call) and (function := path_of(node.func)):
            found |= {(f"{function}()", x.arg) for x in node.keywords if x.arg}
    return found


def in_shell(shell):
    """Those of each command, flag, benchmark and reproduction."""
    found = set()
    for command, *arguments in jaxrl_commands(shell):
        if not command.islower() or command.startswith("-"):  # A placeholder, or `--version`.
            continue
        found.add(("jaxrl --help", command))
        flags = {x.partition("=")[0] for x in arguments if x.startswith("--")} - {"--help"}
        found |= {(f"jaxrl {command} --help", flag) for flag in flags}
        if command in ("bench", "reproduce") and arguments and arguments[0].isidentifier():
            found |= {("jaxrl list", arguments[0])} if arguments[0].islower() else set()
    return found


def in_prose(span, scope=USUAL_NAMES):
    """Those of inline code, where `f(size=)` stands for a call with that keyword."""
    if span.startswith("jaxrl "):
        return in_shell(span)
    try:
        return in_python(re.sub(r"=(?=[,)])", "=...", span), scope)
    except SyntaxError:
        return set()


def missing(pairs):
    return sorted(f"{owner}: {name}" for owner, name in pairs if not has(owner, name))


def has(owner, name):
    if " " in owner:
        return name in printed(owner) or name.replace("--no", "--", 1) in printed(owner)
    found = resolve(owner.removesuffix("()"))
    if owner.endswith("()"):
        return bool({name, "**"} & parameters(found))
    bases = getattr(found, "__mro__", ())
    is_field = any(name in inspect.get_annotations(base) for base in bases)
    return is_field or resolve(f"{owner}.{name}") is not _NOTHING


_NOTHING = object()


def resolve(path):
    owner, _, name = path.rpartition(".")
    if owner and hasattr(found := resolve(owner), name):
        return getattr(found, name)
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        return _NOTHING


def parameters(function):
    """Their names, with `**` if it takes any keyword."""
    if not callable(function):
        return set()
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    return {"**" if x.kind is x.VAR_KEYWORD else x.name for x in signature.parameters.values()}


@functools.cache
def printed(command):
    """The first word of each line, or every word of `jaxrl list`. Empty if it fails."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        cli.run(command.split()[1:])
    lines = [line.split() for line in out.getvalue().splitlines()]
    return {word for line in lines for word in (line if command == "jaxrl list" else line[:1])}


def _holds_names(path):
    found = resolve(path)
    return inspect.ismodule(found) or inspect.isclass(found)
