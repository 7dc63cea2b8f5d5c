"""What the Pallas backends share: kernels over pytrees of tiles, and the refusal to fall back."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxrl.core import ConfigError
from jaxrl.kernels.delta.backend import Backend, Step, Tiles


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend(Backend):
    """A subclass names its compiler, and writes `scan`."""

    platform: ClassVar[str]
    implementation: ClassVar[str]
    interpret: Any

    @abc.abstractmethod
    def parallel_parameters(self, name: str) -> Any:
        """The compiler's parameters for the named kernel, on a grid of two independent axes."""

    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            store(outputs, function(load(inputs)))

        shapes = jax.eval_shape(jax.vmap(jax.vmap(function)), tiles)
        return self.call_on_chunks(name_of(function), kernel, tiles, shapes)

    def call_on_chunks(
        self, name: str, kernel: Callable[[Tiles, Tiles], None], tiles: Tiles, shapes: Tiles
    ) -> Tiles:
        """Runs a program for every chunk of every sequence."""

        def spec(x: Any) -> pl.BlockSpec:
            return pl.BlockSpec((None, None, *x.shape[2:]), lambda chunk, row: (chunk, row, 0, 0))

        return self.call(
            kernel,
            tiles,
            shapes,
            grid=jax.tree.leaves(tiles)[0].shape[:2],
            in_specs=jax.tree.map(spec, tiles),
            out_specs=jax.tree.map(spec, shapes),
            compiler_params=self.parallel_parameters(name),
            name=name,
        )

    def call(
        self,
        kernel: Callable[[Tiles, Tiles], None],
        inputs: Tiles,
        shapes: Tiles,
        *,
        in_specs: Tiles,
        out_specs: Tiles,
        **options: Any,
    ) -> Tiles:
        """`pallas_call`, for a kernel of one pytree of inputs and one of outputs."""
        (arrays, in_tree), out_tree = jax.tree.flatten(inputs), jax.tree.structure(shapes)

        def flat_kernel(*refs: Any) -> None:
            read, written = refs[: len(arrays)], refs[len(arrays) :]
            kernel(jax.tree.unflatten(in_tree, read), jax.tree.unflatten(out_tree, written))

        if not self.interpret:
            arrays[0] = only_on(arrays[0], self.platform, self.implementation)
        results = pl.pallas_call(
            flat_kernel,
            out_shape=jax.tree.leaves(shapes),
            in_specs=jax.tree.leaves(in_specs),
            out_specs=jax.tree.leaves(out_specs),
            interpret=self.interpret,
            **options,
        )(*arrays)
        return jax.tree.unflatten(out_tree, results)


def name_of(function: Any) -> str:
    """What a kernel that runs the function is called, in profiles too."""
    return str(getattr(function, "func", function).__name__.strip("_<>"))


def scanned_shapes(step: Step, state: jax.Array, tiles: Tiles, columns: Tiles) -> Tiles:
    """Those of `Backend.scan`'s results."""
    over_chunks = jax.vmap(jax.vmap(step), (None, 0, 0))
    return jax.eval_shape(lambda: (state, over_chunks(state, tiles, columns)[1]))


def load(refs: Tiles, index: Any = ...) -> Tiles:
    """The values in a pytree of references."""
    return jax.tree.map(lambda ref: ref[index], refs)


def store(refs: Tiles, values: Tiles, index: Any = ...) -> None:
    """Fills a pytree of references."""
    for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
        ref[index] = value


def only_on(x: jax.Array, platform: str, implementation: str) -> jax.Array:
    """The identity. A program's target is known only when it is lowered, so it is checked then."""
    checked: jax.Array = _only_on.bind(x, platform=platform, implementation=implementation)
    return checked


_only_on = Primitive("jaxrl_only_on")
_only_on.def_abstract_eval(lambda x, **names: x)
_only_on.def_impl(lambda x, **names: jax.jit(functools.partial(_only_on.bind, **names))(x))
batching.defvectorized(_only_on)


def _check_platform(context: Any, x: Any, *, platform: str, implementation: str) -> list[Any]:
    targets = context.platforms or context.module_context.platforms
    if set(targets) != {platform}:
        device = {"tpu": "a TPU", "cuda": "an NVIDIA GPU"}[platform]
        raise ConfigError(
            f"implementation={implementation!r} needs {device}, and this program is for "
            f"{', '.join(targets)}. Use 'xla', or interpret=True to check the kernel slowly."
        )
    return [x]


mlir.register_lowering(_only_on, _check_platform)
