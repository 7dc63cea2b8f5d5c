"""The stored results of `.ci/check-gpu-compile --kernels`, and how it reads and judges a kernel."""

import pytest

from tests.gpu_compile.kernels_cases import CARDS_OF, CASES, STORED, faults, read_figures
from tests.helpers import read_json
from tests.kernels.cases import KERNEL_CALLS

RESULTS = read_json(STORED)["cases"]
LOG = """ptxas info    : Compiling entry function 'advance' for 'sm_90a'
    96 bytes stack frame, 88 bytes spill stores, 92 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers"""


@pytest.mark.parametrize("implementation", CARDS_OF)
def test_every_kernel_of_every_case_has_a_result_that_passes(implementation):
    for name, case in CASES.items():
        if case.implementation == implementation:
            kernels = {x.removesuffix("_without_gradient") for x in RESULTS[name]}
            assert len(kernels) == KERNEL_CALLS[case.rule], name
            assert faults(RESULTS[name]) == [], name


def test_one_spilled_register_or_one_byte_too_many_fails():
    assert faults({"a": (255, 0, 101_376)}) == []
    assert faults({"a": (255, 4, 0), "b": (32, 0, 101_377)}) == [
        "a spills 4 bytes.",
        "b takes 101377 bytes of shared memory.",
    ]
    assert faults({}) == ["It has no kernel."]


def test_a_log_without_its_figures_is_not_read_as_no_spills():
    assert read_figures(LOG, "shmem_bytes=512") == ("advance", (255, 88, 512))
    with pytest.raises(ValueError, match="spill stores"):
        read_figures(LOG.replace("spill stores", "spilled"), "shmem_bytes=512")
