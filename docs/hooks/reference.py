"""The reference as Markdown, read from the code."""

import dataclasses
import functools
import importlib
import inspect
import json
import math
import pkgutil
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

from absl import flags

import jaxrl
from jaxrl import envs, extend
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import Config, Planned, plain
from jaxrl.envs.registry import default_options
from jaxrl.experiments import cli
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.llm.training.config import TrainerConfig

Row = tuple[str, ...]
_OPTION_COLUMNS = ("Option", "Default", "Allowed", "Meaning")
_BOUNDS = {"minimum": "≥", "above": ">", "maximum": "≤"}
# A help string may end with what an unset value means: "Attention's key heads. [num_heads]".
_WHEN_UNSET = re.compile(r" \[([^\]]+)\]$")
_FOR_A_CHECKPOINT = (
    " The defaults below are a tiny model's. A checkpoint has its own `architecture`, and a"
    " pretrained one has [other defaults](../guides/post_training.md#defaults)."
)


def algorithms() -> str:
    """Each registered algorithm's options. A variant lists only how it differs from its base."""
    defaults = {name: default_algorithm(name) for name in ALGORITHMS}
    sections = []
    for name, algorithm in sorted(defaults.items()):
        intro = f"The class of `{name}` is {_link(type(algorithm))}."
        rows = list(option_rows(algorithm))
        if base := _base_of(name, defaults):
            shared = set(option_rows(defaults[base]))
            rows = _differing(rows, shared)
            intro += f" It has the options of [`{base}`](#{base})"
            intro += ", with these changes and additions." if rows else "."
        if isinstance(algorithm, TrainerConfig):
            intro += _FOR_A_CHECKPOINT
        sections.append(_section(name, intro, _table(_OPTION_COLUMNS, rows)))
    return "\n".join(sections)


def components() -> str:
    """The options of each public class that is neither an algorithm nor a built-in task."""
    return "\n".join(
        _section(kind.__name__, f"{_link(kind)}: {_summary(kind)}", _class_options(kind))
        for kind in sorted(filter(_is_component, _public()), key=lambda kind: kind.__name__.lower())
    )


def tasks() -> str:
    """The built-in tasks' options. Tasks that have the same ones share a section."""
    groups: dict[tuple[Row, ...], list[str]] = {}
    for name in envs.names("all"):
        config = default_options(name)
        groups.setdefault(tuple(option_rows(config)) if config else (), []).append(name)
    sections = []
    for rows, names in groups.items():
        listed = ", ".join(f"`{name}`" for name in names)
        if not rows:
            sections.append(_section("Tasks without options", f"{listed}."))
        elif len(names) == 1:
            intro = _summary(type(default_options(names[0])))
            sections.append(_section(names[0], intro, _table(_OPTION_COLUMNS, rows)))
        else:
            title, intro = f"{names[0]} and others", f"These options are those of {listed}."
            sections.append(_section(title, intro, _table(_OPTION_COLUMNS, rows)))
    return "\n".join(sections)


def commands() -> str:
    """Each command's flags."""
    sections = []
    for name, summary in cli.COMMANDS.items():
        command = importlib.import_module(f"{cli.__name__}.{name}_command")
        command.define_flags(values := flags.FlagValues())
        usage = f"```text\njaxrl {name} {command.USAGE}\n```"
        table = _table(("Flag", "Default", "Meaning"), [_flag_row(values[x]) for x in values])
        sections.append(_section(f"jaxrl {name}", summary, usage, table))
    return "\n".join(sections)


def api() -> str:
    """A table of the public packages."""
    rows = [(f"[`{x.__name__}`](api/{x.__name__}.md)", _summary(x)) for x in _packages()]
    return _table(("Package", "Holds"), rows)


SECTIONS: dict[str, Callable[[], str]] = {
    section.__name__: section for section in (algorithms, components, tasks, commands, api)
}


def api_pages() -> dict[str, str]:
    """A page for each public package. A name that two export is described in the first."""
    public, pages = _public(), {}
    for package in _packages():
        elsewhere, entries = [], []
        for name, value in _exports(package):
            path = f"{package.__name__}.{name}"
            if _is_definition(value) and public[value] != path:
                elsewhere.append(f"[`{name}`][{_source(value)}]")
            else:
                entries.append(_api_entry(path, value))
        also = [f"It also exports {', '.join(elsewhere)}."] if elsewhere else []
        parts = [f"# {package.__name__}", inspect.getdoc(package) or "", *also, *entries]
        pages[f"api/{package.__name__}.md"] = "\n\n".join(parts)
    return pages


def option_rows(config: Config, prefix: str = "") -> Iterator[Row]:
    """A row for each option under its dotted name, and one for each nested component."""
    hints = typing.get_type_hints(type(config))
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        yield _option_row(prefix + field.name, value, hints[field.name], field.metadata)
        if isinstance(value, Config):
            yield from option_rows(value, f"{prefix}{field.name}.")


def _option_row(name: str, value: Any, annotation: Any, metadata: Mapping[str, Any]) -> Row:
    slot = next(filter(_is_config, (annotation, *typing.get_args(annotation))), None)
    meaning = metadata.get("doc") or (_summary(slot) if slot else "")
    if isinstance(value, Planned):
        meaning += f" This default suits {value.budget:,.0f} {value.unit}, and follows the budget."
    default, meaning = _with_fallback(_shown(value), meaning)
    return f"`{name}`", default, _allowed(annotation, metadata.get("limits", {})), meaning


def _flag_row(flag: flags.Flag) -> Row:
    default = "" if flag.default is None else _shown(flag.default_unparsed)
    return f"`--{flag.name}`", *_with_fallback(default, flag.help.splitlines()[0].rstrip(";"))


def _with_fallback(default: str, meaning: str) -> tuple[str, str]:
    """Moves what an unset value means from the end of the help to the default."""
    if not (unset := _WHEN_UNSET.search(meaning)):
        return default, meaning
    return f"{default} ({unset[1]})" if default else unset[1], meaning[: unset.start()]


def _shown(value: Any) -> str:
    """A value as `--set` takes it."""
    if value is dataclasses.MISSING:
        return "required"
    return _link(type(value)) if isinstance(value, Config) else f"`{_as_flag(value)}`"


def _as_flag(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_as_flag, value)) or "[]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(plain(value))


def _allowed(annotation: Any, limits: Mapping[str, float]) -> str:
    choices = [
        f"`{choice}`"
        for member in (annotation, *typing.get_args(annotation))
        if typing.get_origin(member) is Literal
        for choice in typing.get_args(member)
    ]
    bounds = [
        f"{sign}&nbsp;{limits[name]:,.10g}"
        for name, sign in _BOUNDS.items()
        if math.isfinite(limits.get(name, math.inf))
    ]
    return ", ".join(choices + bounds)


def _base_of(name: str, defaults: Mapping[str, Algorithm]) -> str | None:
    """The first other algorithm of this one's class, or else of its nearest base class."""
    for kind in type(defaults[name]).__mro__:
        first = next((x for x, algorithm in defaults.items() if type(algorithm) is kind), name)
        if first != name:
            return first
    return None


def _differing(rows: Sequence[Row], shared: set[Row]) -> list[Row]:
    """The rows that the base lacks, with all those of a component that replaces the base's."""
    replaced = tuple(f"{row[0].removesuffix('`')}." for row in rows if row not in shared)
    return [row for row in rows if row not in shared or row[0].startswith(replaced)]


def _class_options(kind: type[Config]) -> str:
    hints = typing.get_type_hints(kind)
    rows = [_option_row(x.name, x.default, hints[x.name], x.metadata) for x in _options_of(kind)]
    return _table(_OPTION_COLUMNS, rows)


def _options_of(value: Any) -> list[dataclasses.Field[Any]]:
    return list(dataclasses.fields(value)) if _is_config(value) else []


def _is_config(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Config)


def _is_component(value: Any) -> bool:
    fields = _options_of(value)
    is_other = bool(fields) and (
        issubclass(value, Algorithm) or value.__name__ in envs.names("all")
    )
    return any("doc" in field.metadata for field in fields) and not is_other


def _api_entry(path: str, value: Any) -> str:
    """A directive of mkdocstrings. Options are left to their own pages, which show them better."""
    name = path.rpartition(".")[2]
    if not _is_definition(value):
        return f"## {name}\n\n`{value!r}`"
    options = [field.name for field in _options_of(value) if "doc" in field.metadata]
    hidden = "|".join(["_.*", *options])
    settings = {"filters": [f"!^({hidden})$"], "inherited_members": not _is_config(value)}
    entry = f"::: {_source(value)}\n    options: {json.dumps(settings)}"
    if _is_component(value):
        return f"{entry}\n\nSee [the options of `{name}`](../components.md#{name.lower()})."
    if options and issubclass(value, Algorithm):
        return f"{entry}\n\nSee [the algorithms' options](../algorithms.md)."
    return f"{entry}\n\nSee [the tasks' options](../tasks.md)." if options else entry


def _packages() -> list[ModuleType]:
    """`jaxrl`, the packages that it exports, and the modules within `jaxrl.extend`."""
    exported = filter(inspect.ismodule, (getattr(jaxrl, name) for name in jaxrl.__all__))
    within = pkgutil.iter_modules(extend.__path__, f"{extend.__name__}.")
    return [jaxrl, *exported, *(importlib.import_module(module.name) for module in within)]


def _exports(package: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in sorted(package.__all__, key=str.lower):
        if not name.startswith("_") and not inspect.ismodule(value := getattr(package, name)):
            yield name, value


@functools.cache
def _public() -> dict[Any, str]:
    """Each public class and function, with the first of its public names."""
    public: dict[Any, str] = {}
    for package in _packages():
        for name, value in _exports(package):
            if _is_definition(value):
                public.setdefault(value, f"{package.__name__}.{name}")
    return public


def _is_definition(value: Any) -> bool:
    return hasattr(value, "__qualname__") and value.__module__.startswith("jaxrl.")


def _source(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _link(kind: type) -> str:
    if kind not in _public():
        return f"`{kind.__name__}`"
    return f"[`{_public()[kind]}`][{_source(kind)}]"


def _summary(value: Any) -> str:
    return " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())


def _section(title: str, *parts: str) -> str:
    return "\n\n".join([f"## {title}", *parts]) + "\n"


def _table(columns: Row, rows: Iterable[Row]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    header = [" | ".join(columns), " | ".join(["---"] * len(columns))]
    return "\n".join(f"| {line} |" for line in header + lines) if lines else ""
