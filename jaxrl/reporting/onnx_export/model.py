"""A function of named arrays as a checked ONNX model."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

import jaxrl
from jaxrl.core import ConfigError
from jaxrl.reporting.onnx_export.graph import OPSET, Graph, Tensor, Untranslatable, Value, held_as
from jaxrl.reporting.onnx_export.translation import translate

# Protocol buffers end at 2 GiB, and the operators need some of that.
MAX_WEIGHT_BYTES = 2 * 10**9


def to_onnx(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    outputs: list[str],
    metadata: Mapping[str, Any],
) -> bytes:
    """Every input and output gains a first axis of any size. Unused inputs are left out.

    Args:
      function: Takes one example's array for each input, and returns a leaf for each output.
      inputs: Their shapes and dtypes, by name.
      outputs: Their names.
      metadata: Numbers and arrays, which the model stores as JSON.
    """
    graph = Graph()
    try:
        given = {name: graph.input(name, x.shape, x.dtype) for name, x in inputs.items()}
        arguments = [x if 0 not in x.shape else np.zeros(x.shape, x.dtype) for x in given.values()]
        with jax.default_matmul_precision("highest"):  # Constants may be folded on a GPU.
            results = dict(zip(outputs, translate(graph, function, *arguments), strict=True))
        return _serialized(_model(graph, given, results), metadata)
    except Untranslatable as error:
        raise ConfigError(
            f"This policy takes or gives {error}, which jaxrl cannot write as ONNX. Export it as "
            ".stablehlo."
        ) from error


def _model(graph: Graph, inputs: dict[str, Tensor], outputs: dict[str, Value]) -> onnx.GraphProto:
    def needed_for(names: list[str]) -> set[str]:
        return {*names, *(x for node in graph.nodes_for(names).values() for x in node.inputs)}

    # A constant output takes the size of its batch from an input, and best from one that is read.
    read = needed_for([x.name for x in outputs.values() if isinstance(x, Tensor)])
    like = max(inputs.values(), key=lambda x: x.name in read)
    sources = {name: graph.batched(x, like) for name, x in outputs.items()}
    needed = needed_for(list(sources.values()))

    constants = {name: x for name, x in graph.constants.items() if name in needed}
    if (size := sum(x.nbytes for x in constants.values())) > MAX_WEIGHT_BYTES:
        raise ConfigError(
            f"An ONNX file holds {MAX_WEIGHT_BYTES / 1e9:g} GB, and this policy has "
            f"{size / 1e9:.3g} GB of weights."
        )
    nodes = [
        _node(node.operator, node.inputs, name, **dict(node.attributes))
        for name, node in graph.nodes_for(sources.values()).items()
    ]
    for name, x in outputs.items():
        if (dtype := _outer_type(x)) == held_as(x.dtype):
            nodes.append(_node("Identity", [sources[name]], name))
        else:
            nodes.append(_node("Cast", [sources[name]], name, to=dtype))
    return helper.make_graph(
        nodes,
        "policy",
        [_declaration(name, x) for name, x in inputs.items() if name in needed],
        [_declaration(name, x) for name, x in outputs.items()],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )


def _serialized(graph: onnx.GraphProto, metadata: Mapping[str, Any]) -> bytes:
    # With the oldest file format that has this opset, so that old runtimes read it.
    model = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxrl",
        producer_version=jaxrl.__version__,
    )
    texts = {name: json.dumps(np.asarray(x).tolist()) for name, x in metadata.items()}
    helper.set_model_props(model, texts)
    content: bytes = model.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return content


def _node(operator: str, inputs: Any, name: str, **attributes: Any) -> onnx.NodeProto:
    if "to" in attributes:
        attributes["to"] = helper.np_dtype_to_tensor_dtype(attributes["to"])
    return helper.make_node(operator, inputs, [name], name, **attributes)


def _outer_type(x: Value) -> np.dtype[Any]:
    """Integers keep their own type outside the graph."""
    return held_as(x.dtype) if held_as(x.dtype).kind == "f" else np.dtype(x.dtype)


def _declaration(name: str, x: Value) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(_outer_type(x))
    return helper.make_tensor_value_info(name, element, ["batch", *x.shape])
