"""What `.ci/check-gpu-compile --kernels` compiles, how it judges that, and the manual's table."""

import itertools
import re
from typing import NamedTuple

from jaxrl.core.hardware import H100, Card
from tests.helpers import ROOT
from tests.kernels.cases import RULES

STORED = ROOT / "tests/gpu_compile/kernels.json"
# What one block may have on an L4 or an RTX card.
MOST_SHARED_BYTES = 99 * 1024
CARDS = {
    "H100": H100,
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0)),
    "A6000": Card("NVIDIA RTX A6000", (8, 6)),
    "L4": Card("NVIDIA L4", (8, 9)),
    "B200": Card("NVIDIA B200", (10, 0)),
    "PRO6000": Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0)),
}
CARDS_OF = {"pallas_gpu": tuple(CARDS), "pallas_mosaic_gpu": ("H100",)}
DTYPES = ("bfloat16", "float32")


class Case(NamedTuple):
    implementation: str
    card: str
    dtype: str
    head: int
    rule: str


class Figures(NamedTuple):
    """A kernel's: the registers and spilled bytes of a thread, and the shared bytes of a block."""

    registers: int
    spilled: int
    shared: int


CASES = {
    "-".join(map(str, case)): case
    for implementation, cards in CARDS_OF.items()
    for case in itertools.starmap(
        Case, itertools.product([implementation], cards, DTYPES, (64, 128), RULES)
    )
}


def read_figures(log, thunks):
    """One kernel's name and figures, from the compilers' log and XLA's sequence of thunks."""

    def only(pattern, text):
        if len(found := set(re.findall(pattern, text))) != 1:
            raise ValueError(f"Expected one match of {pattern!r}, but found {sorted(found)}.")
        return found.pop()

    figures = Figures(
        registers=int(only(r"Used (\d+) registers", log)),
        spilled=int(only(r"(\d+) bytes spill stores", log)),
        shared=int(only(r"(?:shmem_bytes=|dynamic_shared_memory_size %c)(\d+)", thunks + log)),
    )
    return only(r"entry function '(\w+?)(?:_mosaic_gpu_kernel)?'", log), figures


def worst(figures):
    return Figures(*(max((x[field] for x in figures), default=0) for field in range(3)))


def faults(kernels):
    """Why a case's kernels, each a name with its figures, fail the check."""
    found = [] if kernels else ["It has no kernel."]
    for name, figures in kernels.items():
        _, spilled, shared = figures
        if spilled:
            found.append(f"{name} spills {spilled} bytes.")
        if shared > MOST_SHARED_BYTES:
            found.append(f"{name} takes {shared} bytes of shared memory.")
    return found


def table(results):
    """The worst kernel of any rule and size of head."""
    lines = [
        "| Implementation | Card | Inputs | Registers | Spilled bytes | Shared memory, kB |",
        "| --- " * 6 + "|",
    ]
    for key, names in itertools.groupby(results, lambda name: CASES[name][:3]):
        figures = [x for name in names for x in results[name].values()]
        registers, spilled, shared = worst(figures)
        cells = f"`{key[0]}`", *key[1:], registers, spilled, f"{shared / 1024:.0f}"
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)
