"""What a run records of the behaviour of its task and of the user's own algorithm."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxrl.core import hardware, user_code
from jaxrl.core.behaviour import edits
from jaxrl.core.behaviour.hashing import digest, without_credentials
from jaxrl.core.behaviour.introspection import package_of
from jaxrl.core.behaviour.reach import Reach, reach
from jaxrl.core.behaviour.traces import trace_digests
from jaxrl.core.config import Config
from jaxrl.core.family import family_of

Fingerprint = dict[str, Any]

# The method by which a problem gives the JAX functions that define it, as a `Traceable`.
TRACE = "_behaviour_trace"
_ADDRESS = re.compile(r".+\.py(?=:\w+$)")
_before_use: dict[tuple[str, str], str] = {}
_HOW_IT_IS_RUN = ("physics", "pixels", "episode_length", "frame_stack", "renderer")


def of_task(problem: Any, swept: Mapping[str, Any] | None = None) -> Fingerprint:
    """That of a problem that has passed its checks, as JSON data. A sweep gave it `swept`."""
    found, machine = look_at(problem), hardware.describe_machine()
    described = without_addresses(without_credentials(problem.describe()))
    record = _of_python(found) | {
        "task": digest(sorted((k, x) for k, x in described.items() if k not in _HOW_IT_IS_RUN)),
        "swept": swept,
        "legacy_physics": described.get("legacy_physics"),
        "wraps": {name: without_credentials(x.describe()) for name, x in found.wrapped.items()},
        "tables": {
            name: {"tool": machine["versions"].get(x.tool), "digests": _joined(x.digests())}
            for name, x in found.tables.items()
        },
    }
    if hasattr(type(problem), TRACE):
        function, arguments = getattr(problem, TRACE)()
        record["traces"], calls_python = trace_digests(function, *arguments)
        record["hides_work"] = calls_python or found.has_custom_rules or None
        libraries = sorted((found.libraries | machine["versions"]).items())
        record["tracer"] = digest(libraries, machine["platform"], machine["x64"])
        # It also shows what no name does, such as the state of a library's object.
        edits.notice([(problem, f"trace {machine['x64']}", record["traces"])])
    return {name: value for name, value in record.items() if value or value is False}


def of_algorithms(algorithms: Iterable[Config], problem: Any) -> Fingerprint:
    """That of the user's own code in some algorithms. It is empty for ours."""
    roots: dict[str, Any] = {}
    for algorithm in algorithms:
        for name, part in _own_parts(type(algorithm).__name__, algorithm):
            is_taken = name in roots and type(roots[name]) is type(part) and not callable(part)
            if not is_taken and all(part is not x for x in roots.values()):
                roots[name if name not in roots else f"{name} #{len(roots)}"] = part
    edits.notice((found := reach(roots, problem)).bindings.values())
    return {name: value for name, value in _of_python(found).items() if value}


@contextlib.contextmanager
def using(problem: Any) -> Iterator[None]:
    """What changes within this is state, however it is reached, and no edit of the user's."""
    before = reach({"": problem}).values
    try:
        yield
    finally:
        for name, value in reach({"": problem}).values.items() if before else ():
            if (earlier := before.get(name, value)) != value:
                _before_use[name, value] = _before_use.get((name, earlier), earlier)


def look_at(problem: Any) -> Reach:
    """The user's own Python in a problem. If it has been edited, JAX forgets its traces."""
    edits.notice((found := reach({"": problem})).bindings.values())
    return found


def without_addresses(settings: Any) -> Any:
    """Settings, less the places of files whose content a fingerprint covers."""
    if isinstance(settings, str):
        return _ADDRESS.sub("FILE.py", settings)
    if isinstance(settings, list):
        return [without_addresses(item) for item in settings]
    if not isinstance(settings, Mapping):
        return settings
    result = {name: without_addresses(item) for name, item in settings.items()}
    if result.keys() & {"episode_length", "max_turns"}:  # An environment's own attributes.
        result |= {
            x: "PATH" for x, item in result.items() if isinstance(item, str) and os.path.isabs(item)
        }
    if "family" in result and isinstance(options := result.get("options"), dict):
        options |= {name: "FILE" for name in family_of(result).file_options if options.get(name)}
    return result


def split(digests: str) -> dict[str, str]:
    """Those of a table's columns."""
    return dict(item.rpartition("=")[::2] for item in digests.split("\t") if item)


def _joined(digests: Mapping[str, str]) -> str:
    """One line of `config.json`, and not hundreds."""
    return "\t".join(f"{' '.join(name.split())}={value[:8]}" for name, value in digests.items())


def _of_python(found: Reach) -> Fingerprint:
    python = f"{sys.version_info.major}.{sys.version_info.minor}" if found.code else None
    code = {name: " ".join(digests) for name, digests in found.code.items()}
    values = {name: _before_use.get((name, x), x) for name, x in found.values.items()}
    return {"python": python, "code": code, "values": values, "foreign": found.foreign}


def _own_parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The user's configs, and the functions that options hold or name."""
    if isinstance(value, Config):
        if package_of(value) != "jaxrl":
            yield type(value).__name__, value
        for key in getattr(value, "__dataclass_fields__", ()):
            yield from _own_parts(key, getattr(value, key))
    elif isinstance(value, tuple):
        for item in value:
            yield from _own_parts(name, item)
    elif callable(value):
        yield name, value
    elif isinstance(value, str) and (found := user_code.loaded(value)):
        yield name, found
