"""The model that is scored, and a task in its tokens."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from jaxrl.core import ConfigError, checked
from jaxrl.llm.generation.text import reply_limit
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder, checked_precision
from jaxrl.llm.models.pretrained import current_checksum, open_pretrained
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.dataset import Encoding, Targets, TokenizedDataset
from jaxrl.llm.training.policy import LanguagePolicy


class Subject:
    """A policy or a checkpoint. Its weights are read last, since much can be refused without."""

    def __init__(
        self,
        given: Any,
        dtype: str | None = None,
        revision: str | None = None,
        chat: bool | None = None,
        template_kwargs: Mapping[str, Any] | str | None = None,
        legacy: bool | None = None,
    ) -> None:
        self._given, self._revision = given, revision
        self.chat: bool | None = checked("chat", chat, bool | None)
        self._source: Any = given
        if isinstance(given, LanguagePolicy):
            if revision is not None:
                raise ConfigError("revision is for a checkpoint on the hub, and this is a policy.")
            dtype, self.chat = dtype or given.dtype, given.chat if chat is None else chat
        elif isinstance(given, str | os.PathLike):
            self._source = open_pretrained(os.fspath(given), revision)
        else:
            raise ConfigError(
                f"The model must be a language policy, or a checkpoint's folder or name, not a "
                f"{type(given).__name__}. llm.save_model makes a checkpoint of a Decoder."
            )
        self.dtype = checked_precision(dtype or "float32")
        self.architecture: Architecture = self._source.architecture
        self.tokenizer: Tokenizer = self._source.tokenizer.with_template_kwargs(
            template_kwargs, legacy=legacy
        )
        self.is_chat = self.tokenizer.has_chat_template if self.chat is None else self.chat

    @functools.cached_property
    def model(self) -> Decoder:
        """With its weights."""
        if isinstance(self._given, LanguagePolicy):
            is_same = self._given.dtype == self.dtype  # A copy would read its base again.
            return (self._given if is_same else self._given.replace(dtype=self.dtype)).model
        model: Decoder = self._source.model(self.dtype, None)
        return model

    def identity(self) -> dict[str, Any]:
        """What tells it from other models."""
        if isinstance(self._given, LanguagePolicy):
            base = self._given.base
            return {"name": "policy"} | (
                {"base": base[0], "base_checksum": base[2]} if base else {}
            )
        name, commit = os.fspath(self._given), self._source.address[1]
        return {"name": name, "commit": commit, "checksum": current_checksum(name, self._revision)}


def read_task(
    policy: LanguagePolicy | Subject,
    task: TextTask,
    targets: Targets,
    max_new_tokens: int | None,
    max_length: int | None = None,
    skip_long: bool = False,
) -> TokenizedDataset:
    """A task in a model's tokens."""
    task.refresh()
    has_gap = not policy.architecture.causal
    max_length = checked("max_length", max_length, int | None, minimum=2)
    limit = checked("max_new_tokens", max_new_tokens, int | None, minimum=1)
    if has_gap:
        limit = reply_limit(policy.architecture, policy.tokenizer, limit)
    encoding = Encoding(
        tokenizer=policy.tokenizer,
        targets=targets,
        chat=policy.chat,
        max_length=policy.architecture.length_limit(max_length),
        max_new_tokens=limit,
        skip_long=skip_long,
        has_gap=has_gap,
    )
    return TokenizedDataset(task, encoding)
