import contextlib
import os
import signal
from pathlib import Path

import jax
import pytest
from jax._src import compiler as jax_compiler

from jaxrl.core.files import cache_home
from jaxrl.runner.compile import xla_options

pytest_plugins = ["tests.slicing"]

# Their promises are about the programs that users get.
_OPTIMIZED_FOLDERS = ("runner", "storage")
# XLA's older code generator takes half as long over a small kernel.
_QUICK_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keeps the commands that tests run out of the user's compilation cache."""
    # Warp's kernels take minutes to build, so they stay where they are.
    os.environ.setdefault("WARP_CACHE_PATH", str(cache_home().with_name("warp")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def ctrl_c_enabled():
    """A shell's background jobs ignore SIGINT, and so would their children."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def _use_quick_emitters(patch):
    """JAX has no setting for this, and XLA_FLAGS would reach the optimised tests too."""
    usual = jax_compiler.get_compile_options

    def get_compile_options(*arguments, env_options_overrides=None, **others):
        overrides = _QUICK_EMITTERS | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **others)

    patch.setattr(jax_compiler, "get_compile_options", get_compile_options)


@contextlib.contextmanager
def _unoptimized():
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu" and xla_options.accepted(_QUICK_EMITTERS):
            _use_quick_emitters(patch)
        patch.setitem(xla_options._CPU_OPTIONS, "xla_backend_optimization_level", 0)
        yield


@pytest.fixture(scope="module")
def unoptimized_programs():
    """For modules that compile many large programs, and run each for a moment."""
    with _unoptimized():
        yield


@pytest.fixture(autouse=True)
def _quick_compiler(request):
    """Quick tests spend their time compiling, not running."""
    marks = filter(None, map(request.node.get_closest_marker, ("slow", "optimized")))
    needs_speed = any(mark.kwargs.get("optimized", True) for mark in marks)
    folder = request.path.relative_to(Path(__file__).parent).parts[0]
    if needs_speed or folder in _OPTIMIZED_FOLDERS:
        yield
        return
    jax.config.update("jax_disable_most_optimizations", True)
    with _unoptimized():
        yield
    jax.config.update("jax_disable_most_optimizations", False)
