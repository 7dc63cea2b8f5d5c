"""The model that a trainer starts from: a checkpoint, or an architecture that reads bytes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder, draw_weights
from jaxrl.llm.models.pretrained import open_pretrained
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
        """It has no weights if the model is from scratch. Those that are trained stay float32."""
        model, config = self._without_weights(), self._config
        if self._dataset is not None:
            model = model.replace(remat=self.plan(self._dataset).remat)
        if self.pretrained is None:
            return model
        stored_as = config.dtype if config.lora_rank else "float32"
        return model.replace(params=self.pretrained.model(stored_as, model.mesh).params)

    def first_params(self, key: jax.Array) -> Any:
        """All weights, or the adapters."""
        config = self._config
        if self.pretrained is None:
            return draw_weights(key, config.architecture)
        if config.lora_rank is None:
            return jax.tree.map(jnp.copy, self.frozen.params)
        return self.frozen.with_lora(key, config.lora_rank, config.lora_alpha).adapters

    def with_params(self, params: Any) -> Decoder:
        """The model that has these trained weights."""
        return updates.assemble(self.frozen, params)

    def current(self, state: LanguageState) -> Decoder:
        """The model as trained so far."""
        return self.with_params(state.weights.params)

    def starting(self, state: LanguageState) -> Decoder | None:
        """The model before any training, if it is a checkpoint or was kept."""
        if self.pretrained:
            return self.frozen
        return state.reference and self.with_params(state.reference)

    def plan(self, dataset: TokenizedDataset) -> planner.Plan:
        """How training on these examples fits the devices. It reads no weights."""
        longest = dataset.prompt_length + self._config.rows_of_a_prompt(dataset)[1]
        return planner.plan(self._without_weights(), longest, self._config.remat)

    def prompts_at_once(self, prompt_length: int, rows: int, length: int) -> int:
        """How many, each with so many rows of a length, go into one pass of a gradient."""
        fitting = sizing.trained_at_once(self._without_weights(), prompt_length, rows, length)
        return self._config.micro_batch_size or fitting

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

    def _without_weights(self) -> Decoder:
        config = self._config
        return Decoder(
            params={},
            architecture=self.architecture,
            dtype=config.dtype,
            remat=bool(config.remat),
            mesh=sharding.make_mesh(config.mesh),
        )
