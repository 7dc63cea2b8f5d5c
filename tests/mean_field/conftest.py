import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compiler(unoptimized_programs):
    """These tests compile many small programs, and run each once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
