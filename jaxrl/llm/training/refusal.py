"""Refuses a job that cannot fit its devices, and says which would."""

import bisect
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jaxrl.core import ConfigError, hardware
from jaxrl.llm.cache import forget
from jaxrl.llm.training import defaults
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.model_config import ModelConfig
from jaxrl.llm.training.planner import Plan, plan

_Config = TypeVar("_Config", bound=ModelConfig)

_MESHES = [
    (devices // model, model)
    for devices in (2**power for power in range(1, 11))
    for model in (1, 2, 4, 8)
    if model <= devices
]


def require_room(config: TrainerConfig, dataset: TokenizedDataset) -> None:
    """It reads no weights."""
    require_fit(config, lambda x: BaseModel(x).plan(dataset), _shorter(config, dataset))


def require_fit(
    config: _Config, plan_of: Callable[[_Config], Plan], shorter: Iterable[str]
) -> None:
    """The same for any way to plan. `shorter` names lengths that fit, and is read only then."""
    found = plan_of(config)
    if found.fits:
        return
    advice = [*shorter, *_other_options(config, plan_of)]
    raise ConfigError(
        f"Training takes {found.bytes / 1e9:,.1f} GB on a device, of which weights and the "
        f"optimiser take {found.resident / 1e9:,.1f}, and there are {found.available / 1e9:,.1f}. "
        + (f"It fits with {', or with '.join(advice)}." if advice else "Use a smaller model.")
    )


def _shorter(config: TrainerConfig, dataset: TokenizedDataset) -> Iterator[str]:
    """The greatest length that fits, if any does."""
    base = BaseModel(config)
    job = base.job(dataset)

    def fits_new_tokens(limit: int) -> bool:
        forget(shorter := copy.copy(dataset))
        shorter.max_new_tokens = limit
        return base.plan(shorter).fits

    def fits_length(limit: int) -> bool:
        width = min(job.prompt_length, limit)
        return plan(dataclasses.replace(job, longest=limit, prompt_length=width)).fits

    if limit := largest(fits_new_tokens, dataset.max_new_tokens):
        yield f"max_new_tokens={limit}"
    elif (limit := largest(fits_length, job.longest)) > 1:
        yield f"max_length={limit} and skip_long"


def largest(fits: Callable[[int], bool], too_large: int) -> int:
    """The largest size that fits, or 0."""
    return bisect.bisect(range(1, too_large), False, key=lambda size: not fits(size))


def _other_options(config: _Config, plan_of: Callable[[_Config], Plan]) -> list[str]:
    """Each that is enough at the present lengths, or else all together."""

    def fits(changes: dict[str, Any]) -> bool:
        with contextlib.suppress(ConfigError):  # A method may not allow them.
            return plan_of(config.replace(**changes)).fits
        return False

    savings: dict[str, Any] = {"remat": True} if config.remat is False else {}
    if config.dtype == "float32" and hardware.has_bfloat16():
        savings["dtype"] = "bfloat16"
    if isinstance(config, TrainerConfig) and config.model and not config.lora_rank:
        savings["lora_rank"] = defaults.fine_tuning(type(config)).lora_rank
    enough = [{name: x} for name, x in savings.items() if fits({name: x})]
    if not enough and fits(savings):
        enough = [savings]
    if hardware.platform() != "cpu":  # A CPU's devices share one memory.
        meshes = (shape for shape in _MESHES if fits({"mesh": shape}))
        enough += [{"mesh": "{},{}".format(*shape)}] if (shape := next(meshes, None)) else []
    return [" and ".join(f"{name}={x}" for name, x in changes.items()) for changes in enough]
