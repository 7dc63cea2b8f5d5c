import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(quick_compiler):
    pass
