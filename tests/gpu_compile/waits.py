"""Finds where a compiled program makes a GPU's host wait, in the text of its optimised HLO."""

import dataclasses
import re
from pathlib import PurePath

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%\S+ = .*?[})\]] (while|conditional|call|custom-call)\(")
_CALLED = re.compile(r"(?:body|condition|to_apply|(?:true|false)_computation)=%([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Wait:
    kind: str
    """`conditional`, `loop` or `callback`."""
    source: str
    """The file and function that traced it."""
    scope: str
    """The innermost `jax.named_scope`, or whatever else encloses it."""
    times: int
    """In one call, if every branch is taken. A loop of unstated length turns once."""
    is_at_every_turn: bool
    """Whether it recurs with every turn of a loop, other than one that states its usual turns."""


def find_waits(text, *, in_one_turn=False):
    """With `in_one_turn`, those in one turn of the outermost loop, such as the runner's."""
    computations, entry = _computations(text)
    sources = _sources(text)

    def visit(name, times, is_repeated, is_outside_loops):
        for operation, line in computations[name]:
            scopes = _field(r'op_name="([^"]*)"', line) or ""
            scope = _field(r"(\w+)\)*/\w+$", scopes) or ""
            place = sources.get(_field(r"stack_frame_id=(\d+)", line), "unknown"), scope
            inside = times, is_repeated
            if operation == "custom-call":
                if "callback" in _field(r'custom_call_target="([^"]*)"', line):
                    yield Wait("callback", *place, times, is_repeated)
                continue
            if operation == "conditional":
                yield Wait("conditional", *place, times, is_repeated)
            elif known := _field(r'"known_trip_count":\{"n":"(\d+)"', line):
                inside = times * int(known), is_repeated or int(known) > 1
            elif operation == "while" and (usual := _field(r"^usual_turns_(\d+)$", scope)):
                yield Wait("loop", *place, times * (int(usual) + 1), is_repeated)
                inside = times * int(usual), is_repeated
            elif operation == "while" and in_one_turn and is_outside_loops:
                yield Wait("loop", *place, 1, False)
            elif operation == "while":
                yield Wait("loop", *place, 2 * times, True)
                inside = times, True
            branches = _field(r"branch_computations=\{([^}]*)\}", line) or ""
            for called in _CALLED.findall(line) + re.findall(r"%([\w.-]+)", branches):
                yield from visit(called, *inside, is_outside_loops and operation != "while")

    return list(visit(entry, 1, False, True))


def _computations(text):
    """The instructions of each that matter here, and the name of the first to run."""
    found, entry, current = {}, None, []
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = found[header[2]] = []
            entry = header[2] if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            current.append((instruction[1], line))
    return found, entry


def _sources(text):
    """By the number of a stack frame."""

    def table(title, pattern):
        rows = _field(rf"\n{title}\n((?:.+\n)*)", text) or ""
        return {number: rest for number, *rest in re.findall(rf"(?m)^(\d+) {pattern}", rows)}

    files, functions = table("FileNames", '"(.*)"'), table("FunctionNames", '"(.*)"')
    places = table("FileLocations", r"\{file_name_id=(\d+) function_name_id=(\d+)")
    names = {
        number: "/".join(PurePath(files[file][0]).parts[-2:])
        + f":{functions[function][0].partition('.<locals>')[0]}"
        for number, (file, function) in places.items()
    }
    frames = table("StackFrames", r"\{file_location_id=(\d+)")
    return {number: names[place] for number, (place,) in frames.items()}


def _field(pattern, text):
    return (match := re.search(pattern, text)) and match[1]
