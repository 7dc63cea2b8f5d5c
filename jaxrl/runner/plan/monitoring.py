"""The arguments of `train` that watch a sweep, and whether this sweep can be watched so."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core import ConfigError, checked, describe
from jaxrl.core.family import family_of
from jaxrl.runner.plan.sweep import RunSpec, Sweep
from jaxrl.storage.progress import Row
from jaxrl.storage.weights_and_biases import MAX_RUNS, WandbLog

Callback = Callable[[Row], object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Monitoring:
    """None of them changes what a run learns."""

    callback: Callback | None = None
    keep_best: bool = False
    wandb: str | None = None
    allow_no_signal: bool = False

    def __post_init__(self) -> None:
        checked("keep_best", self.keep_best, bool)
        checked("allow_no_signal", self.allow_no_signal, bool)
        if self.callback is not None:
            _check_callback(self.callback)
        if self.wandb is not None:
            WandbLog.check_project(self.wandb)

    def settings(self, sweep: Sweep, stored: dict[str, Any] | None) -> dict[str, Any]:
        """Its entries of `config.json`, given the config that the sweep continues, if any."""
        keeps_best = self.keep_best if stored is None else stored.get("keep_best", False)
        if self.keep_best and not keeps_best:
            raise ConfigError(
                "This sweep began without keep_best, so its earlier policies are gone. Leave "
                "keep_best out, or use another workdir."
            )
        for spec in sweep.variants() if keeps_best else ():
            if (unseen := unseen_problem(spec)) is not spec.problem.problem:
                spec.algorithm.check(unseen)
        if self.wandb and len(sweep.specs) > MAX_RUNS:
            raise ConfigError(
                f"This sweep has {len(sweep.specs):,} runs, and wandb takes at most {MAX_RUNS}. "
                "Split the sweep, or use tensorboard or a callback."
            )
        if self.wandb and jax.process_index() == 0:
            WandbLog.log_in()
        goes_on = self.allow_no_signal or (stored or {}).get("allow_no_signal")
        chosen = {"keep_best": keeps_best, "allow_no_signal": goes_on}
        return {name: True for name, is_chosen in chosen.items() if is_chosen}


def unseen_problem(spec: RunSpec) -> Any:
    """That on which a run's best policy is scored. Raises `ConfigError` if there is none."""
    problem = spec.problem.problem
    return family_of(problem).unseen(problem, describe(spec.algorithm))


def _check_callback(callback: Any) -> None:
    wanted = f"callback={callback!r} must be a plain function that takes one row"
    is_lazy = inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback)
    if not callable(callback) or isinstance(callback, type) or is_lazy:
        raise ConfigError(f"{wanted}.")
    try:
        inspect.signature(callback, follow_wrapped=False).bind({})
    except TypeError as error:
        raise ConfigError(f"{wanted}: {error}.") from None
    except ValueError:  # Some built-in functions state no signature.
        pass
