"""The options of a language model's weights and their optimiser, whatever it learns from."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, ConfigError, describe, option
from jaxrl.core.defaults import Adaptive, is_outdated
from jaxrl.kernels.delta.dispatch import Implementation
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Precision
from jaxrl.llm.models.pretrained import (
    current_checksum,
    describe_source,
    following,
    open_pretrained,
)
from jaxrl.llm.models.tokenizer import BYTE_VOCABULARY
from jaxrl.llm.training.planner import Plan
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import ScheduleOptions


class ModelConfig(Algorithm, ScheduleOptions, Adaptive):
    """What pretraining shares with the trainers on text tasks."""

    optimizer_settings: ClassVar[dict[str, Any]] = {"per_leaf": True}
    placement_options: ClassVar[tuple[str, ...]] = ("mesh", "delta_implementation")
    deciding_options: ClassVar[tuple[str, ...]] = ("model", "revision")
    usual_architecture: ClassVar[Architecture] = Architecture(vocab_size=BYTE_VOCABULARY)

    model: str | None = option(None, "A checkpoint's folder or hub name. [from scratch]")
    revision: str | None = option(None, "Its branch, tag or commit on the hub.")
    model_checksum: str | None = option(None, "Refuses other files. Training fills it in.")
    architecture: Architecture = usual_architecture
    dtype: Precision = option("float32", "The type of activations and frozen weights.")
    remat: bool | None = option(None, "Whether to recompute each block, to store less. [by memory]")
    delta_implementation: Implementation | None = option(
        None, "How delta rules are computed in training. [xla]"
    )
    mesh: tuple[int, ...] | None = option(None, "Devices along `data` and `model`.", minimum=1)
    learning_rate: float = option(1e-3, "The optimiser's step size.", minimum=0)
    ramp_steps: float = option(0.0, "The rate rises from 0 over so many steps.", minimum=0)
    decay_steps: float = option(
        0.0, "Steps over which the rate falls linearly; 0 keeps it.", minimum=0
    )
    final_rate_fraction: float = option(
        0.0, "Share of the rate left after `decay_steps`.", minimum=0, maximum=1
    )
    weight_decay: float = option(0.0, "Decay of the matrices, times the rate.", minimum=0)
    max_grad_norm: float = option(1.0, "The gradient is shortened to this length.", above=0)

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return field.name == "architecture" or super()._is_static(field)

    def unused_options(self) -> list[str]:
        return super().unused_options() + ["architecture"] * (self.model is not None)

    def validate(self) -> None:
        if self.model is None:
            for name in ("revision", "model_checksum"):
                if getattr(self, name) is not None:
                    raise ConfigError(f"{name} applies to a checkpoint. Name one with model.")
        elif self.architecture != self.usual_architecture:
            raise ConfigError(f"model={self.model} has its own architecture, so leave that unset.")
        if self.mesh is not None and len(self.mesh) != 2:
            raise ConfigError(f"mesh={self.mesh} must have two sizes, for data and for model.")

    def check_defaults(self) -> None:
        """Refuses those that were chosen for other files than `model` has now."""
        if is_outdated(self):
            raise ConfigError(
                "A checkpoint was written after this trainer was made, or the hub was out of reach "
                "then, so the trainer has another model's defaults. Make it again."
            )

    def optimizer_at(self, iteration: jax.Array) -> Optimizer:
        """With the rate of an iteration."""
        steps = (jnp.asarray(iteration, jnp.float32) + 1) * self.steps_per_iteration
        ramp = jnp.minimum(steps / jnp.maximum(self.ramp_steps, 1), 1)
        return self.make_optimizer(self.scheduled(iteration).learning_rate * ramp)

    @property
    def spans_processes(self) -> bool:
        return sharding.spans_processes(self.mesh)

    def for_fine_tuning(self) -> Self:
        raise ConfigError(
            "A language model starts from a checkpoint, and not by init_from. A finished run has "
            "one for each seed: use --model=RUN/models/run_0, or in Python the option model."
        )

    def pinned(self) -> Self:
        if self.model is None or self.model_checksum:
            return self
        return self.replace(model_checksum=current_checksum(self.model, self.revision))

    def sources(self) -> list[dict[str, Any]]:
        if not self.model:
            return []
        source = describe_source("model", self.model, self.revision)
        architecture = open_pretrained(self.model, self.revision, self.model_checksum).architecture
        return [source | {"architecture": describe(architecture)}]

    def following(
        self, recorded: Sequence[Mapping[str, Any]]
    ) -> contextlib.AbstractContextManager[None]:
        return following(recorded)


def describe_passes(plan: Plan, size: str) -> str:
    """For `describe_plan`."""
    return (
        f"Passes of up to {size}, {'with' if plan.remat else 'without'} remat, take at most "
        f"{plan.bytes / 1e9:,.1f} GB of a device's {plan.available / 1e9:,.1f}."
    )
