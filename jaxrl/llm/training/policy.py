"""A trained language model, as the runner exports it."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Decision, JaxrlError, Policy, static
from jaxrl.core.files import PathLike
from jaxrl.llm.generation.text import generate
from jaxrl.llm.models import hub_config
from jaxrl.llm.models.adapters import write_adapters
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.chat_template import Conversation
from jaxrl.llm.models.checkpoint import save_model
from jaxrl.llm.models.decoder import Decoder, Precision, is_concrete
from jaxrl.llm.models.peft_adapter import check_layout
from jaxrl.llm.models.pretrained import Pretrained, open_pretrained
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.training.updates import assemble
from jaxrl.storage.paths import ADAPTER_FOLDER

_logger = logging.getLogger("jaxrl")


class LanguagePolicy(Policy):
    """`policy.generate(prompts)` gives completions, and `policy(tokens)` the next token."""

    params: Any
    """All weights, or only the adapters."""
    architecture: Architecture = static()
    tokenizer_files: tuple[tuple[str, str], ...] = static(repr=False)
    dtype: Precision = static()
    chat: bool | None = static()
    base: tuple[str, str | None, str | None] | None = static()
    """The name, revision and checksum of the checkpoint that adapters belong to."""
    base_commit: str | None = static(default=None)
    """If that is a PEFT adapter, the commit of its own base on the hub."""

    @property
    def model(self) -> Decoder:
        """With adapters, this reads the checkpoint that they were trained on."""
        if self.base is None:
            return Decoder(params=self.params, architecture=self.architecture, dtype=self.dtype)
        adapter = jax.tree.leaves(self.params)[0]
        is_placed = isinstance(adapter, jax.Array) and is_concrete(adapter)
        mesh = getattr(adapter.sharding, "mesh", None) if is_placed else None
        return self._on(self._pretrained.model(self.dtype, mesh))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that it was trained with."""
        return Tokenizer("the policy", dict(self.tokenizer_files))

    def with_base(self, name: PathLike, revision: str | None = None) -> Self:
        """The same adapters, after their checkpoint has moved. Other content is refused."""
        if self.base is None:
            raise ConfigError("This policy holds all its weights, so it has no base.")
        start = open_pretrained(str(name), revision, self.base[2])
        start.check_content()
        return self.replace(base=start.address, base_commit=start.source.base_commit)

    def save_model(self, folder: PathLike) -> None:
        """Writes a new folder for transformers, with any adapters merged in on the host."""
        if self.base is None:
            return save_model(folder, self.model, self.tokenizer)
        with self._pretrained.for_saving(self.dtype) as frozen:
            save_model(folder, self._on(frozen), self.tokenizer)

    def save_adapters(self, folder: PathLike) -> None:
        """Writes a new folder in PEFT's layout, with the tokenizer and the name of the base."""
        if self.base is None:
            raise ConfigError("This policy trained all its weights, so it has no adapters.")
        check_layout(self.architecture)
        self._pretrained.check_content()
        write_adapters(folder, self.params, self.tokenizer, self._pretrained.source)

    def generate(self, prompts: Sequence[str | Conversation], **options: Any) -> list[str]:
        """Takes the options of `llm.generate`."""
        return generate(self.model, self.tokenizer, prompts, **{"chat": self.chat, **options})

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        return Decision(action=self(observation, key))

    def __call__(self, observation: Any, key: jax.Array | None = None) -> jax.Array:
        tokens = np.asarray(observation) if is_concrete(observation) else observation
        shape, model = self.batch_shape(tokens), self.model
        if not self.architecture.causal:
            raise ConfigError("A diffusion model has no next token. Use its generate method.")
        logits = model.logits(model.hidden(tokens.reshape(-1, tokens.shape[-1]))[0][:, -1])
        chosen = logits.argmax(1) if key is None else jax.random.categorical(key, logits)
        return chosen.reshape(shape)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        if not (jnp.ndim(observation) and jnp.issubdtype(observation.dtype, jnp.integer)):
            raise ConfigError("This policy takes tokens. For text, use its generate method.")
        return tuple(observation.shape[:-1])

    @functools.cached_property
    def _pretrained(self) -> Pretrained:
        assert self.base
        return open_pretrained(*self.base, base_commit=self.base_commit)

    def _on(self, frozen: Decoder) -> Decoder:
        return assemble(frozen.replace(architecture=self.architecture), self.params)

    def _export(self, folder: Path) -> None:
        self.save_model(folder)
        if not (self.base and hub_config.family_of(self.architecture)):
            return
        try:
            self._pretrained.check_content()
        except JaxrlError as error:  # The weights in memory are right, so the merged model stays.
            _logger.warning("The model is saved without a folder of adapters: %s", error)
        else:
            self.save_adapters(folder / ADAPTER_FOLDER)
