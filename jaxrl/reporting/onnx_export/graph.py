"""An ONNX graph under construction, whose tensors all have a leading batch axis."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrl.core import ConfigError

OPSET = 13
MAX_NODES = 100_000
_REFUSED = "Refused"


class Untranslatable(Exception):
    """What a rule cannot express, as a phrase."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that depends on the inputs. Its shape and dtype are JAX's, for one example."""

    name: str
    shape: tuple[int, ...]
    dtype: Any


Value = Tensor | np.ndarray
"""An array is a constant, which all examples share."""


@dataclasses.dataclass(frozen=True)
class Node:
    """An operator with one output."""

    operator: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


def held_as(dtype: Any) -> np.dtype[Any]:
    """The type that stands for one of JAX's. Runtimes have few operators for any but these four."""
    if dtype in (np.bool_, np.int32):
        return np.dtype(dtype)
    if dtype in (np.float32, np.float64):
        return np.dtype(np.float32)
    if dtype in (np.int8, np.int16, np.int64, np.uint8, np.uint16, np.uint32):
        return np.dtype(np.int64)
    raise Untranslatable(f"numbers of type {dtype}")


class Graph:
    """Nodes and constants by name. Equal ones are made once, so unrolled loops share weights."""

    def __init__(self) -> None:
        self.constants: dict[str, np.ndarray] = {}
        self._nodes: dict[str, Node] = {}
        self._names: dict[Any, str] = {}
        self._narrow_inputs: dict[str, str] = {}
        self._before_reshape: dict[str, Tensor] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """A value that the model is given."""
        if held_as(dtype).itemsize <= dtype.itemsize:
            return Tensor(name, shape, dtype)
        widened = self.node("Cast", name, to=held_as(dtype))
        self._narrow_inputs[widened] = name  # So that frames go from bytes straight to floats.
        return Tensor(widened, shape, dtype)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds an operator on tensors, names or constants; returns the name of its output."""
        node = Node(operator, tuple(map(self.name_of, inputs)), tuple(attributes.items()))
        if node not in self._names:
            if len(self._nodes) >= MAX_NODES:
                raise ConfigError(
                    f"With its loops unrolled, this policy has over {MAX_NODES:,} ONNX operators. "
                    "Export it as .stablehlo."
                )
            self._names[node] = name = f"/{operator}_{len(self._nodes)}"
            self._nodes[name] = node
        return self._names[node]

    def name_of(self, value: Any) -> str:
        """That of a tensor, or of a constant, which it adds."""
        if isinstance(value, Tensor | str):
            return value if isinstance(value, str) else value.name
        array = np.asarray(value)
        array = array.astype(held_as(array.dtype))
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._names:
            self._names[key] = name = f"/constant_{len(self.constants)}"
            self.constants[name] = array
        return self._names[key]

    def refusal(self, reason: str, operands: Iterable[Value]) -> str:
        """Stands for a value that has no translation. That is an error if an output needs it."""
        return self.node(_REFUSED, *(x for x in operands if isinstance(x, Tensor)), reason=reason)

    def nodes_for(self, outputs: Iterable[str]) -> dict[str, Node]:
        """Those that the outputs need, in an order in which they can run."""
        needed = set(outputs)
        for name, node in reversed(self._nodes.items()):
            if name in needed:
                needed.update(node.inputs)
        nodes = {name: node for name, node in self._nodes.items() if name in needed}
        for node in nodes.values():
            if node.operator == _REFUSED:
                raise ConfigError(
                    f"This policy uses {dict(node.attributes)['reason']}, which jaxrl cannot write "
                    "as ONNX. Export it as .stablehlo."
                )
        return nodes

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """Reshapes each example."""
        if not isinstance(x, Tensor):
            return x.reshape(shape)
        source = self._before_reshape.get(x.name, x)
        if source.shape == tuple(shape):
            return Tensor(source.name, source.shape, x.dtype)
        name = self.node("Reshape", source, [0, *shape])  # A 0 keeps the size of the batch.
        self._before_reshape[name] = source
        return Tensor(name, tuple(shape), x.dtype)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        """Permutes the axes of each example."""
        if not isinstance(x, Tensor):
            return x.transpose(order)
        shape = tuple(x.shape[axis] for axis in order)
        if (moved := [axis for axis in order if x.shape[axis] != 1]) == sorted(moved):
            return self.reshape(x, shape)
        name = self.node("Transpose", x, perm=(0, *(int(axis) + 1 for axis in order)))
        return Tensor(name, shape, x.dtype)

    def cast(self, x: Value, dtype: Any) -> Value:
        """Converts values that the new type can hold."""
        if not isinstance(x, Tensor):
            return x.astype(dtype)
        if held_as(x.dtype) == held_as(dtype):
            return Tensor(x.name, x.shape, dtype)
        source = self._narrow_inputs.get(x.name, x.name)
        return Tensor(self.node("Cast", source, to=held_as(dtype)), x.shape, dtype)

    def batched(self, x: Value, like: Tensor) -> str:
        """Gives a constant a row for each example of `like`."""
        if isinstance(x, Tensor):
            return x.name
        size = self.node("Slice", self.node("Shape", like), [0], [1])
        shape = self.node("Concat", size, x.shape, axis=0) if x.shape else size
        return self.node("Expand", x[None], shape)
