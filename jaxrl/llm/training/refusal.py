"""Refuses a job that cannot fit its devices, and says which would."""

import bisect
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl.core import ConfigError, hardware
from jaxrl.llm.cache import forget
from jaxrl.llm.training import defaults
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.planner import plan

_MESHES = [
    (devices // model, model)
    for devices in (2**power for power in range(1, 11))
    for model in (1, 2, 4, 8)
    if model <= devices
]


def require_room(config: TrainerConfig, dataset: TokenizedDataset) -> None:
    """It reads no weights."""
    found = BaseModel(config).plan(dataset)
    if found.fits:
        return
    advice = [*_shorter(config, dataset), *_other_options(config, dataset)]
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

    if limit := _largest(fits_new_tokens, dataset.max_new_tokens):
        yield f"max_new_tokens={limit}"
    elif (limit := _largest(fits_length, job.longest)) > 1:
        yield f"max_length={limit} and skip_long"


def _largest(fits: Callable[[int], bool], too_large: int) -> int:
    """Or 0."""
    return bisect.bisect(range(1, too_large), False, key=lambda size: not fits(size))


def _other_options(config: TrainerConfig, dataset: TokenizedDataset) -> list[str]:
    """Each that is enough at the present lengths, or else all together."""

    def fits(changes: dict[str, Any]) -> bool:
        with contextlib.suppress(ConfigError):  # A method may not allow them.
            return BaseModel(config.replace(**changes)).plan(dataset).fits
        return False

    savings: dict[str, Any] = {"remat": True} if config.remat is False else {}
    if config.dtype == "float32" and hardware.has_bfloat16():
        savings["dtype"] = "bfloat16"
    if config.model and not config.lora_rank:
        savings["lora_rank"] = defaults.fine_tuning(type(config)).lora_rank
    enough = [{name: x} for name, x in savings.items() if fits({name: x})]
    if not enough and fits(savings):
        enough = [savings]
    if hardware.platform() != "cpu":  # A CPU's devices share one memory.
        meshes = (shape for shape in _MESHES if fits({"mesh": shape}))
        enough += [{"mesh": "{},{}".format(*shape)}] if (shape := next(meshes, None)) else []
    return [" and ".join(f"{name}={x}" for name, x in changes.items()) for changes in enough]
