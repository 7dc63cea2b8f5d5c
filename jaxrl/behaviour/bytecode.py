"""What a Python function does and refers to, read from the code that really runs.

Source text would not do: a notebook may have none, and a file may have changed since its import.
"""

import bisect
import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

Step = tuple[str, Any]
"""An attribute as `(".", name)`, or an item with a constant key as `("[", key)`."""

_OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "RESUME")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_CLASS_NOTES = ("__doc__", "__firstlineno__", "__static_attributes__")
_MUTATING_METHODS = frozenset(
    (
        *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop"),
        *("popitem", "popleft", "remove", "setdefault", "update"),
    )
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """A function, with the functions, lambdas and comprehensions inside it.

    Attributes:
      instructions: All that it does, as one version of Python compiles it.
      vocabulary: Its operators and names, which every version compiles alike.
      constants: Its literals. `instructions` refers to them by their place here.
      references: Each global or enclosed name, with what is looked up on it straight away.
      attributes: Every name that it looks up on anything.
      assigned: What it binds: an outer `name`, an `.attribute` or a `[key`.
      altered: Those that it may change in place, and any `(local` or argument.
      imports: The modules that it imports when it runs, each with its level.
    """

    instructions: tuple[Any, ...]
    vocabulary: frozenset[str]
    constants: tuple[Any, ...]
    references: frozenset[tuple[str, tuple[Step, ...]]]
    attributes: frozenset[str]
    assigned: frozenset[str]
    altered: frozenset[str]
    imports: frozenset[tuple[str, int]]

    @functools.cached_property
    def literals(self) -> list[Any]:
        """The constants that every version has: not its own tuples, `None`s and booleans."""
        return [x for x in _flattened(self.constants) if not (x is None or isinstance(x, bool))]

    @functools.cached_property
    def texts(self) -> frozenset[str]:
        """Those of them that are strings."""
        return frozenset(x for x in self.literals if isinstance(x, str))


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    """Comments, docstrings, line numbers and the names of local variables do not show in it."""
    instructions: list[Any] = []
    constants: list[Any] = []
    operators, references, attributes, assigned, altered, imports = (set[Any]() for _ in range(6))
    for part in _with_inner(code):
        listed = _instructions(part)
        instructions += _normalized(part, listed, constants)
        for index, one in enumerate(listed):
            # A variable that only its own inner functions enclose is a local one.
            is_outer = "DEREF" not in one.opname or one.argval in code.co_freevars
            if one.opname in _OUTER_LOADS and is_outer and one.argval != "__class__":
                references.add((one.argval, _steps(listed, index)))
            elif one.opname in (*_ATTRIBUTE_LOADS, "IMPORT_FROM"):
                attributes.add(one.argval)
            elif one.opname in ("STORE_GLOBAL", "STORE_DEREF") and is_outer:
                assigned.add(one.argval)
            elif one.opname == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__"):
                assigned.add(f".{one.argval}")
            elif one.opname == "IMPORT_NAME":
                imports.add((one.argval, listed[index - 2].argval))
            elif one.opname in ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE"):
                operators.add(one.argval if one.opname == "COMPARE_OP" else one.argrepr or "minus")
        for name, is_assigned in _changed_in_place(listed, code.co_freevars):
            (assigned if is_assigned else altered).add(name)
    vocabulary = operators | attributes | {name for name, _ in references}
    return Reading(
        instructions=tuple(instructions),
        vocabulary=frozenset(vocabulary - {"[]", "super", "AssertionError"}),
        constants=tuple(constants),
        references=frozenset(references),
        attributes=frozenset(attributes),
        assigned=frozenset(assigned),
        altered=frozenset(altered),
        imports=frozenset(imports),
    )


def defaults(function: types.FunctionType) -> dict[str, Any]:
    """Its default arguments, by name."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _flattened(constants: Any) -> Iterator[Any]:
    for constant in constants:
        if isinstance(constant, slice):
            constant = constant.start, constant.stop, constant.step
        yield from _flattened(constant) if isinstance(constant, tuple | frozenset) else (constant,)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    listed = [x for x in dis.get_instructions(code) if x.opname not in _WITHOUT_EFFECT]
    notes = {
        i for i, x in enumerate(listed) if x.opname == "STORE_NAME" and x.argval in _CLASS_NOTES
    }
    return [x for i, x in enumerate(listed) if not notes & {i, i + 1}]


def _changed_in_place(
    listed: Sequence[dis.Instruction], enclosed: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    """Each container that is, and with True each constant key that is given a new value."""
    stores = {_start(x) for x in listed if x.opname in _ITEM_STORES}
    for index, one in enumerate(listed):
        is_cell = one.opname == "LOAD_DEREF" and one.argval not in enclosed
        is_local = is_cell or one.opname.startswith("LOAD_FAST")
        if not (is_local or one.opname in _OUTER_LOADS):
            continue
        # From 3.13 on, one instruction may load two locals.
        *others, name = one.argval if isinstance(one.argval, tuple) else (one.argval,)
        steps = _steps(listed, index)
        names = [f"({name}" if is_local else name, *(f"{kind}{key}" for kind, key in steps)]
        if names[-1][0] == "." and names[-1][1:] in _MUTATING_METHODS:
            yield names[-2], False
        elif _start(one) in stores:
            yield from ((f"({other}", False) for other in others)
            end = index + 1 + sum(1 + (kind == "[") for kind, _ in steps)
            key, after = listed[end : end + 2]
            is_constant = isinstance(key.argval, str) and key.opname in _CONSTANT_LOADS
            if is_constant and after.opname in ("COPY", *_ITEM_STORES) and names[-1][0] != "(":
                yield f"[{key.argval}", True
            else:
                yield names[-1], False


def _normalized(
    code: types.CodeType, listed: Sequence[dis.Instruction], constants: list[Any]
) -> Iterator[Any]:
    """Appends the literals to `constants`."""
    offsets = [one.offset for one in listed]
    yield code.co_argcount, code.co_kwonlyargcount
    for one in listed:
        argument = one.arg
        if one.opcode in dis.hasconst and argument is not None:
            if not isinstance(constant := code.co_consts[argument], types.CodeType):
                constants.append(constant)
            argument = None
        elif one.opname in _CONSTANT_LOADS:
            constants.append(one.argval)
        elif one.opcode in dis.hasname:
            argument = one.argval
        elif one.opcode in dis.hasjrel:  # Counted in instructions, since some are left out.
            argument = bisect.bisect_left(offsets, one.argval)
        yield one.opname, argument


def _steps(listed: Sequence[dis.Instruction], index: int) -> tuple[Step, ...]:
    """The lookups that follow an instruction."""
    steps: list[Step] = []
    rest = (listed[i] for i in range(index + 1, len(listed)))
    for one in rest:
        if one.opname in _ATTRIBUTE_LOADS:
            steps.append((".", one.argval))
        elif one.opname in _CONSTANT_LOADS and _is_lookup(next(rest, None)):
            steps.append(("[", one.argval))
        else:
            break
    return tuple(steps)


def _is_lookup(one: dis.Instruction | None) -> bool:
    return one is not None and (one.opname == "BINARY_SUBSCR" or one.argrepr == "[]")


def _start(one: dis.Instruction) -> tuple[int | None, int | None]:
    """Where its expression begins, which `cache` and `cache[key]` have in common."""
    return (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
