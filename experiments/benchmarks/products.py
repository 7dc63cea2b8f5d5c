"""Counts the arithmetic in the matrix products of a program that XLA compiled for a CPU."""

import math
import re
import statistics

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_ARRAY = re.compile(r"%(\S+) = \w+\[([\d,]*)\]")
_PRODUCT = re.compile(r" dot\(%([^\s,]+),.*lhs_contracting_dims=\{([\d,]*)\}")
_CALL = re.compile(r"(?:calls|body|to_apply)=%([^\s,]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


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
