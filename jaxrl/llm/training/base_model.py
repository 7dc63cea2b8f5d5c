"""The model that a trainer starts from: a checkpoint, or an architecture that reads bytes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.decoder import Decoder, Precision, draw_weights, is_concrete
from jaxrl.llm.models.pretrained import Pretrained, open_pretrained
from jaxrl.llm.models.tokenizer import byte_tokenizer
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import planner, sizing, updates
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.updates import LanguageState


class BaseModel:
    """It joins the weights that a state holds with those that stay frozen."""

    def __init__(
        self,
        config: TrainerConfig,
        task: TextTask | None = None,
        dataset: TokenizedDataset | None = None,
    ) -> None:
        """Outside a sweep, `task` keeps the checkpoint open. `dataset` decides an unset `remat`."""
        self._config, self._dataset, self.pretrained = config, dataset, None
        self._jobs: dict[TokenizedDataset, planner.Job] = {}
        if config.model is not None:
            address = config.model, config.revision, config.model_checksum
            self.pretrained = open_pretrained(*address, holder=task)
        tokenizer = self.pretrained.tokenizer if self.pretrained else byte_tokenizer()
        self.tokenizer = tokenizer.with_template_kwargs(
            config.chat_template_kwargs, legacy=config.legacy_tokens
        )
        architecture = (self.pretrained or config).architecture
        self.architecture = architecture.replace(causal=False) if config.unmasking else architecture

    @property
    def frozen(self) -> Decoder:
        """It has weights only under adapters. Those that are trained stay float32."""
        model, config = self._without_weights(), self._config
        if not (self.pretrained and config.lora_rank):
            return model
        return model.replace(params=self.pretrained.model(config.dtype, model.mesh).params)

    def first_params(self, key: jax.Array) -> Any:
        """All weights, or the adapters."""
        config = self._config
        if config.lora_rank:
            return self.frozen.with_lora(key, config.lora_rank, config.lora_alpha).adapters
        return first_weights(key, self.pretrained or config.architecture, config.mesh)

    def with_params(self, params: Any) -> Decoder:
        """The model that has these trained weights."""
        return updates.assemble(self.frozen, params)

    def current(self, state: LanguageState) -> Decoder:
        """The model as trained so far."""
        return self.with_params(state.weights.params)

    def starting(self, state: LanguageState) -> Decoder | None:
        """The model before any training, if it is a checkpoint or was kept.

        When all weights are trained, the first call loads a second copy of the checkpoint.
        """
        if self.pretrained is None:
            return state.reference and self.with_params(state.reference)
        if self._config.lora_rank:
            return self.frozen
        model = self.frozen
        return model.replace(params=self.pretrained.model(self._reference_dtype, model.mesh).params)

    def plan(self, dataset: TokenizedDataset, longest: int | None = None) -> planner.Plan:
        """How training on these examples, or on rows of `longest` tokens, fits the devices."""
        job = self.job(dataset)
        if longest is None:
            return planner.plan(job)
        return planner.plan(
            dataclasses.replace(job, longest=longest, remat=self.plan(dataset).remat)
        )

    def job(self, dataset: TokenizedDataset) -> planner.Job:
        """All that its plan follows from."""
        if dataset not in self._jobs:
            self._jobs[dataset] = self._job(dataset)
        return self._jobs[dataset]

    def _job(self, dataset: TokenizedDataset) -> planner.Job:
        config = self._config
        rows, length = config.rows_of_a_prompt(dataset)
        longest = dataset.prompt_length + length
        if sizing.is_packed(self.architecture) and length == dataset.target_length:
            # In a pack, the longest prompt need not meet the longest completion.
            longest = min(longest, max(dataset.max_length, length))
        return planner.Job(
            setup=self.setup,
            remat=config.remat,
            longest=longest,
            prompt_length=dataset.prompt_length,
            draws=config.draws(dataset),
            held=config.held_bytes(dataset, planner.footprint(self.setup).trained),
            rows=config.batch_size * rows,
        )

    @functools.cached_property
    def setup(self) -> planner.Setup:
        """What decides the arrays that training keeps."""
        config = self._config
        has_reference = config.needs_reference and not config.lora_rank
        return planner.Setup(
            architecture=self.architecture,
            dtype=config.dtype,
            lora_rank=config.lora_rank,
            mesh=config.mesh,
            optimizer=jax.tree.structure(config.make_optimizer()),
            reference=self._reference_dtype if has_reference else None,
        )

    def policy(self, params: Any) -> LanguagePolicy:
        """With adapters, it names the checkpoint and does not hold its weights."""
        config = self._config
        start = self.pretrained if config.lora_rank else None
        return LanguagePolicy(
            params=params,
            architecture=self.architecture,
            tokenizer_files=tuple(self.tokenizer.files.items()),
            dtype=config.dtype,
            chat=config.chat,
            base=start.address if start else None,
            base_commit=start.source.base_commit if start else None,
        )

    @property
    def _reference_dtype(self) -> Precision:
        """Causal attention casts every weight to the activations' type, so that type is enough."""
        a = self.architecture
        is_enough = self.pretrained and sizing.is_packed(a) and not a.has_delta_rule
        return self._config.dtype if is_enough else "float32"

    def _without_weights(self) -> Decoder:
        config, dataset = self._config, self._dataset
        return Decoder(
            params={},
            architecture=self.architecture,
            dtype=config.dtype,
            remat=bool(config.remat) if dataset is None else self.plan(dataset).remat,
            mesh=sharding.make_mesh(config.mesh),
            delta_implementation=config.delta_implementation,
        )


def first_weights(
    key: jax.Array, start: Pretrained | Architecture, mesh_shape: tuple[int, ...] | None
) -> Any:
    """A checkpoint's or random ones, in new float32 arrays that training may use up."""
    mesh = sharding.make_mesh(mesh_shape)
    if isinstance(start, Architecture):
        return sharding.created(mesh, start, functools.partial(draw_weights, key, start))
    if is_tiny(start.architecture):  # A compiled program holds it as a constant.
        return jax.tree.map(jnp.copy, start.model("float32", mesh).params)
    if is_concrete(key, jnp.zeros(())):
        return start.read("float32", mesh).params
    # So that finding the state's shapes reads nothing.
    shapes = start.shapes("float32", None).params
    return jax.pure_callback(lambda: start.read("float32", None).params, shapes)
