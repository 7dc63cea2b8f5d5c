"""The arithmetic in a program's matrix products, and how fast the machine can do it."""

import math
import re
import statistics
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, hardware
from jaxrl.core.problem import StaticProblem
from jaxrl.experiments.benchmarks.rounds import Job, repeating
from jaxrl.runner.compile.program import compile_program
from jaxrl.runner.compile.xla_options import compiler_options

_PRODUCT_SIZE = {"cpu": 2048, "gpu": 8192}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_ARRAY = re.compile(r"%(\S+) = \w+\[([\d,]*)\]")
_PRODUCT = re.compile(r" dot\(%([^\s,]+),.*lhs_contracting_dims=\{([\d,]*)\}")
_CALL = re.compile(r"(?:calls|body|to_apply)=%([^\s,]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def product_size(quick: bool) -> int:
    """The side of matrices that are large enough for the device's full rate."""
    return 64 if quick else _PRODUCT_SIZE[hardware.platform()]


def product_jobs(size: int) -> dict[str, Job]:
    """For each of XLA's two libraries, a function that multiplies square matrices so many times."""
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.float32)
    lowered = jax.jit(jnp.matmul).lower(matrix, matrix)
    options = {"default product": {}, "runner's product": compiler_options(runs_once=False)}
    return {name: repeating(lowered.compile(x), matrix, matrix) for name, x in options.items()}


def iteration_flops(algorithm: Algorithm, env: Any) -> float:
    """`product_flops` of one run's iteration, as XLA compiles it for a CPU."""
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        program = compile_program(jax.tree.structure(algorithm), StaticProblem(env), 1, cpu)
        return product_flops(program.advance.as_text())


def product_flops(compiled_text: str) -> float:
    """Two operations for each multiply-add, after XLA has dropped unused and repeated products.

    A loop whose length is not known counts once, and a conditional as the mean of its branches.
    """
    found = _COMPUTATION.findall(compiled_text)
    bodies = {name: body for _, name, body in found}

    def count(name: str) -> float:
        shapes = {array: _numbers(shape) for array, shape in _ARRAY.findall(bodies[name])}
        total = 0.0
        for line in bodies[name].splitlines():
            if product := _PRODUCT.search(line):
                contracted = [shapes[product[1]][axis] for axis in _numbers(product[2])]
                total += 2 * math.prod(contracted + _numbers(_ARRAY.findall(line)[0][1]))
            elif branches := _BRANCHES.search(line):
                total += statistics.fmean(map(count, re.findall(r"%([^\s,]+)", branches[1])))
            elif call := _CALL.search(line):
                total += count(call[1]) * int(trips[1] if (trips := _TRIPS.search(line)) else 1)
        return total

    return count(next(name for is_entry, name, _ in found if is_entry))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]
