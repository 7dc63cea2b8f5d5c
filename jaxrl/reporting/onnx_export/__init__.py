"""Translates a JAX function of one example into an ONNX model of a batch.

`translation` walks the function's jaxpr and fills a `graph`. A primitive becomes operators by one
of the `rules`, or simpler primitives by one of the `decompositions`. Only `model` imports onnx.
"""
