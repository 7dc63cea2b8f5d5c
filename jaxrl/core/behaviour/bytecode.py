"""What a Python function does and refers to, read from the code that really runs.

Source text would not do: a notebook may have none, and a file may have changed since its import.
"""

import bisect
import dataclasses
import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Step = tuple[str, Any]
"""An attribute as `(".", name)`, or an item with a constant key as `("[", key)`."""
Code = Sequence[dis.Instruction]

_OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG", "RESUME")
_CLASS_NOTES = ("__doc__", "__firstlineno__", "__static_attributes__")
_MUTATING_METHODS = frozenset(
    (
        *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop"),
        *("popitem", "popleft", "remove", "setdefault", "update"),
    )
)


class Chain(NamedTuple):
    """A name, with what is looked up on it straight away, as in `self.config["goal"]`."""

    name: str
    steps: tuple[Step, ...]
    is_local: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """A function, with the functions, lambdas and comprehensions inside it.

    Attributes:
      instructions: All that it does, as one version of Python compiles it.
      vocabulary: Its operators and names, which every version compiles alike.
      constants: Its literals, in the order in which `instructions` loads them.
      references: The chains that start with a global or enclosed name.
      attributes: Every name that it looks up on anything, with any constant key that follows.
      assigned: The chains to whose end it gives a new value.
      altered: Those whose end it may change in place.
      has_computed_names: Whether it gives `getattr` a name that is no literal.
      imports: The modules that it imports when it runs, each with its level.
    """

    instructions: tuple[Any, ...]
    vocabulary: frozenset[str]
    constants: tuple[Any, ...]
    references: frozenset[Chain]
    attributes: frozenset[tuple[str, Any]]
    assigned: frozenset[Chain]
    altered: frozenset[Chain]
    has_computed_names: bool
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
        stores = {_start(x): x for x in listed if x.opname in _STORES}
        for index, one in enumerate(listed):
            # A variable that only its own inner functions enclose is a local one.
            is_outer = "DEREF" not in one.opname or one.argval in code.co_freevars
            if one.opname.startswith(("LOAD_FAST", *_OUTER_LOADS)) and one.argval != "__class__":
                # From 3.13 on, one instruction may load two locals.
                name = one.argval[-1] if isinstance(one.argval, tuple) else one.argval
                steps, end = _steps(listed, index)
                chain = Chain(name, steps, is_local=not (is_outer and one.opname in _OUTER_LOADS))
                references |= set() if chain.is_local else {chain}
                for changed, is_assigned in _change(
                    chain, listed[end : end + 2], stores.get(_start(one))
                ):
                    (assigned if is_assigned else altered).add(changed)
            elif one.opname in (*_ATTRIBUTE_LOADS, "IMPORT_FROM"):
                kind, key = next(iter(_steps(listed, index)[0]), (".", None))
                attributes.add((one.argval, key if kind == "[" else None))
            elif one.opname in ("STORE_GLOBAL", "STORE_DEREF") and is_outer:
                assigned.add(Chain(one.argval, ()))
            elif one.opname == "IMPORT_NAME":
                imports.add((one.argval, listed[index - 2].argval))
            elif one.opname in ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE"):
                operators.add(one.argval if one.opname == "COMPARE_OP" else one.argrepr or "minus")
    vocabulary = operators | {x[0] for x in attributes | references}
    return Reading(
        instructions=tuple(instructions),
        vocabulary=frozenset(vocabulary - {"[]", "super", "AssertionError"}),
        constants=tuple(constants),
        references=frozenset(references),
        attributes=frozenset(attributes),
        assigned=frozenset(assigned),
        altered=frozenset(altered),
        has_computed_names=any(map(_computes_names, _with_inner(code))),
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


def _instructions(code: types.CodeType) -> Code:
    listed = [x for x in dis.get_instructions(code) if x.opname not in _WITHOUT_EFFECT]
    notes = {
        i for i, x in enumerate(listed) if x.opname == "STORE_NAME" and x.argval in _CLASS_NOTES
    }
    return [x for i, x in enumerate(listed) if not notes & {i, i + 1}]


def _normalized(code: types.CodeType, listed: Code, constants: list[Any]) -> Iterator[Any]:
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


def _steps(listed: Code, index: int) -> tuple[tuple[Step, ...], int]:
    """The lookups that follow an instruction, and the index after them."""
    steps: list[Step] = []
    while len(ahead := listed[(index := index + 1) : index + 3]) > 1:
        first, second = ahead[:2]
        if first.opname in _CONSTANT_LOADS and (
            second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        ):
            steps.append(("[", first.argval))
            index += 1
        elif first.opname not in _ATTRIBUTE_LOADS:
            break
        elif first.argval == "get" and second.opname in _CONSTANT_LOADS and _ends_a_key(ahead[-1]):
            return (*steps, ("[", second.argval)), index
        else:
            steps.append((".", first.argval))
    return tuple(steps), index


def _computes_names(code: types.CodeType) -> bool:
    listed = [x for x in _instructions(code) if x.opname != "PUSH_NULL"]
    for index in (
        i for i, x in enumerate(listed) if x.opname == "LOAD_GLOBAL" and x.argval == "getattr"
    ):
        end = _steps(listed, index + 1)[1]
        if not (listed[end].opname in _CONSTANT_LOADS and _ends_a_key(listed[end + 1])):
            return True
    return False


def _ends_a_key(one: dis.Instruction) -> bool:
    """Whether `get` or `getattr` is called now, or after a constant default."""
    return one.opname in ("PRECALL", "CALL", *_CONSTANT_LOADS)


def _change(
    chain: Chain, after: Code, store: dis.Instruction | None
) -> Iterator[tuple[Chain, bool]]:
    """What a statement that begins with a chain changes, and whether by assigning to it."""
    kind, last = chain.steps[-1] if chain.steps else ("", "")
    store = after[0] if after and after[0].opname == "STORE_ATTR" else store
    if kind == "." and last in _MUTATING_METHODS:
        yield chain._replace(steps=chain.steps[:-1]), False
    elif store and store.opname == "STORE_ATTR":
        if after[0].opname in ("STORE_ATTR", "COPY"):
            yield chain._replace(steps=(*chain.steps, (".", store.argval))), True
    elif store and after[0].opname in _CONSTANT_LOADS and after[1].opname in ("COPY", *_STORES):
        yield chain._replace(steps=(*chain.steps, ("[", after[0].argval))), True
    elif store:
        yield chain, False


def _start(one: dis.Instruction) -> tuple[int | None, int | None]:
    """Where its expression begins, which `cache` and `cache[key]` have in common."""
    return (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
