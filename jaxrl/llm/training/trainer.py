"""What all trainers of language models share: the model, its optimiser and the examples."""

import abc
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Metrics
from jaxrl.core.record import Record
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder, Precision, draw_weights
from jaxrl.llm.models.tokenizer import BYTE_VOCABULARY, Tokenizer, byte_tokenizer
from jaxrl.llm.tasks.guard import function_for
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, sizing, updates
from jaxrl.llm.training.dataset import Targets, TokenizedDataset, cached_corpus
from jaxrl.llm.training.losses import Loss
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.prompt_samplers import Epochs, PromptSampler
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.start import (
    Start,
    current_checksum,
    describe_source,
    following,
    make_mesh,
    open_start,
)
from jaxrl.nn import optimizer

_TINY = Architecture(vocab_size=BYTE_VOCABULARY)


class LanguageState(Record):
    """A checkpoint's frozen weights are not in here, so they are neither copied nor saved."""

    weights: updates.Trainable
    schedule: Any
    """The state of the prompt sampler, and of any scheduler."""
    reference: Any
    """The first weights of a model from scratch, if a part needs them."""
    reward: Any = None
    """The state of GRPO's reward."""


class LanguageTrainer(Algorithm):
    """A method says which rows an iteration learns from, and by which loss."""

    targets: ClassVar[Targets] = None
    _takes_one_turn: ClassVar[bool] = False

    model: str | None = option(None, "A checkpoint's folder or hub name. [from scratch]")
    revision: str | None = option(None, "Its branch, tag or commit on the hub.")
    model_checksum: str | None = option(None, "Refuses other files. Training fills it in.")
    architecture: Architecture = _TINY
    lora_rank: int | None = option(None, "Train adapters of this rank. [all weights]", minimum=1)
    lora_alpha: float | None = option(None, "They count alpha / rank times. [the rank]", above=0)
    dtype: Precision = option("float32", "Of activations and frozen weights.")
    remat: bool = option(False, "Whether to recompute each block, to store less.")
    mesh: tuple[int, ...] | None = option(None, "Devices along `data` and `model`.", minimum=1)
    chat: bool | None = option(None, "Whether a prompt is a message. [if there is a template]")
    max_length: int | None = option(None, "Of a prompt with its reply. [the model's]", minimum=2)
    skip_long: bool = option(False, "Whether to leave longer examples out, and count them.")
    max_new_tokens: int | None = option(None, "In a reply. [64, or an exact answer's]", minimum=1)
    prompts: PromptSampler = Epochs()
    batch_size: int = option(32, "The prompts of an iteration.", minimum=1)
    micro_batch_size: int | None = option(None, "The most in one pass. [by memory]", minimum=1)
    learning_rate: float = option(1e-3, "AdamW's.", minimum=0)
    ramp_steps: float = option(0.0, "The rate rises from 0 over so many steps.", minimum=0)
    decay_steps: float = option(0.0, "It falls linearly over so many; 0 keeps it.", minimum=0)
    final_rate_fraction: float = option(0.0, "Where it ends.", minimum=0, maximum=1)
    weight_decay: float = option(0.0, "Of matrices, times the rate.", minimum=0)
    max_grad_norm: float = option(1.0, "The gradient is shortened to this length.", above=0)
    eval_examples: int = option(500, "The most held-out examples to score.", minimum=1)
    eval_max_new_tokens: int | None = option(None, "In their replies. [as above]", minimum=1)

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return field.name == "architecture" or super()._is_static(field)

    def validate(self) -> None:
        if self.model is None:
            for name in ("revision", "model_checksum", "lora_rank"):
                if getattr(self, name) is not None:
                    raise ConfigError(f"{name} applies to a checkpoint. Name one with model.")
            if self.architecture.vocab_size != BYTE_VOCABULARY:
                bytes_only = self.architecture.replace(vocab_size=BYTE_VOCABULARY)
                object.__setattr__(self, "architecture", bytes_only)
        elif self.architecture != _TINY:
            raise ConfigError(f"model={self.model} has its own architecture, so leave that unset.")
        if self.lora_alpha is not None and self.lora_rank is None:
            raise ConfigError("lora_alpha needs a lora_rank.")
        if self.mesh is not None and len(self.mesh) != 2:
            raise ConfigError(f"mesh={self.mesh} must have two sizes, for data and for model.")

    @property
    @abc.abstractmethod
    def objective(self) -> Loss:
        """What to minimise."""

    @abc.abstractmethod
    def rows_of_a_prompt(self, corpus: TokenizedDataset) -> tuple[int, int]:
        """How many a prompt has, and their greatest length."""

    @property
    def steps_per_iteration(self) -> int:
        return self.batch_size

    @property
    def needs_reference(self) -> bool:
        """Whether anything reads the starting model."""
        return self.objective.needs_reference

    def with_parts(self, key: jax.Array, problem: TextTask, state: LanguageState) -> LanguageState:
        """Adds to the first weights the state of whatever chooses and scores the examples."""
        return state.replace(schedule=self.prompts.init(key, self.corpus(problem)))

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        """Whether a step or an evaluation reads text."""
        return corpus.can_score and not corpus.is_exact

    def pinned(self) -> Self:
        if self.model is None or self.model_checksum:
            return self
        return self.replace(model_checksum=current_checksum(self.model, self.revision))

    def sources(self) -> list[dict[str, Any]]:
        return [describe_source("model", self.model, self.revision)] if self.model else []

    def following(
        self, recorded: Sequence[Mapping[str, Any]]
    ) -> contextlib.AbstractContextManager[None]:
        return following(recorded)

    def check(self, problem: Any) -> None:
        if not isinstance(problem, TextTask):
            raise ConfigError(f"{self.name} trains on text, such as envs.make('Arithmetic').")
        problem.refresh()
        function_for.cache_clear()  # Their files may have been edited since the last run.
        if problem.environment and self._takes_one_turn:
            raise ConfigError(f"{problem.name} has several turns, and {self.label} takes one.")
        if not (self._architecture.causal or self._unmasking):
            raise ConfigError(
                f"{self.label} predicts the next token, so it needs causal=True. Diffusion models "
                "train with denoising, agrpo and diffu_grpo."
            )
        corpus = self.corpus(problem)
        if corpus.is_exact and (limit := self._eval_limit(corpus)) < corpus.longest_answer:
            raise ConfigError(
                f"An answer takes up to {corpus.longest_answer} tokens with its end, so a limit of "
                f"{limit} new tokens is too low."
            )
        self._micro_batch_size(corpus)

    def is_compiled(self, problem: TextTask) -> bool:
        corpus = self.corpus(problem)
        is_small = sizing.fits_in_a_program(self._architecture, corpus)
        return is_small and self.mesh is None and not self.needs_host(corpus)

    def init(self, key: jax.Array, problem: TextTask) -> LanguageState:
        model_key, schedule_key = jax.random.split(key)
        params: Any
        if self.model is None:
            params = draw_weights(model_key, self.architecture)
        elif self.lora_rank is None:
            params = jax.tree.map(jnp.copy, self._frozen.params)
        else:
            params = self._frozen.with_lora(model_key, self.lora_rank, self.lora_alpha).adapters
        keeps_start = self.model is None and self.needs_reference
        state = LanguageState(
            weights=updates.Trainable.create(params),
            schedule=None,
            reference=jax.tree.map(jnp.copy, params) if keeps_start else None,
        )
        return self.with_parts(schedule_key, problem, state)

    def shardings(self, state: LanguageState) -> Any:
        mesh = make_mesh(self.mesh)
        return mesh and sharding.of_weights(mesh, self._architecture, state)

    def policy(self, state: LanguageState) -> LanguagePolicy:
        return LanguagePolicy(
            params=state.weights.params,
            architecture=self._architecture,
            tokenizer_files=tuple(self._tokenizer.files.items()),
            dtype=self.dtype,
            chat=self.chat,
            base=self._start.address if self.lora_rank else None,
        )

    def samples(self, problem: Any, snapshots: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
        return evaluation.read_samples(self.corpus(problem), snapshots)

    def corpus(self, task: TextTask) -> TokenizedDataset:
        """What it trains on."""
        return self.tokenized(task)

    def tokenized(self, task: TextTask, **changes: Any) -> TokenizedDataset:
        """A task in this model's tokens. `changes` are arguments of `TokenizedDataset`."""
        most = self._architecture.max_length
        options: dict[str, Any] = {
            "targets": self.targets,
            "chat": self.chat,
            "max_length": min(self.max_length or most, most),
            "max_new_tokens": self.max_new_tokens,
            "reserved": self.eval_max_new_tokens or 0,
            "skip_long": self.skip_long,
        }
        return cached_corpus(task, self._tokenizer, **options | changes)

    def current_model(self, state: LanguageState) -> Decoder:
        """The model as trained so far."""
        return updates.assemble(self._frozen, state.weights.params)

    def starting_model(self, state: LanguageState) -> Decoder | None:
        """The model before any training, if it is a checkpoint or was kept."""
        if self.model:
            return self._frozen
        return state.reference and updates.assemble(self._frozen, state.reference)

    def log_probs(
        self, model: Decoder, corpus: TokenizedDataset, rows: Rows, sampling: Sampling
    ) -> jax.Array:
        """Of each token of these rows, a micro-batch at a time."""
        size = self._micro_batch_size(corpus)
        return jnp.asarray(updates.log_probs_of(model, rows, sampling, size))

    def with_reference(
        self, state: LanguageState, corpus: TokenizedDataset, rows: Rows, sampling: Sampling
    ) -> Rows:
        """Adds the starting model's log-probabilities, if the loss needs them."""
        if not (self.objective.needs_reference and (start := self.starting_model(state))):
            return rows
        return rows.replace(reference_log_probs=self.log_probs(start, corpus, rows, sampling))

    def learn(
        self,
        key: jax.Array,
        state: LanguageState,
        corpus: TokenizedDataset,
        rows: Rows,
        iteration: jax.Array,
        sampling: Sampling,
        **passes: int,
    ) -> tuple[LanguageState, Metrics, jax.Array]:
        """Gradient steps on these rows. It also returns the gap that `updates.learn` does."""
        steps = (jnp.asarray(iteration, jnp.float32) + 1) * self.steps_per_iteration
        ramp = jnp.minimum(steps / jnp.maximum(self.ramp_steps, 1), 1)
        options: dict[str, Any] = passes
        lesson = updates.Lesson(
            loss=self.objective,
            sampling=sampling,
            learning_rate=self.learning_rate * ramp * optimizer.remaining_share(self, iteration),
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm,
            length_limit=rows.tokens.shape[1],
            micro_batch_size=self._micro_batch_size(corpus),
            **options,
        )
        rows = rows.trimmed() if self._architecture.causal else rows
        rows = self.with_reference(state, corpus, rows, sampling)
        weights, metrics, gap = updates.learn(key, state.weights, self._frozen, rows, lesson)
        return state.replace(weights=weights), metrics, gap

    def judge_replies(
        self,
        key: jax.Array,
        corpus: TokenizedDataset,
        state: LanguageState,
        score: Any = None,
        score_range: tuple[float, float] | None = None,
    ) -> Metrics:
        """The task's scores, or `score(rows)`, of greedy replies to held-out prompts."""
        if not (score or corpus.can_score):
            return {}
        model, limit = self.current_model(state), self._eval_limit(corpus)
        return evaluation.judge_replies(
            key,
            model,
            corpus,
            count=self.eval_examples,
            batch_size=evaluation.rows_at_once(model, corpus, limit),
            max_new_tokens=limit,
            score=score,
            score_range=score_range,
            unmasking=self._unmasking,
        )

    def prompts_at_once(self, prompt_length: int, rows: int, length: int) -> int:
        """How many, each with so many rows of a length, go into one pass of a gradient."""
        model = Decoder(params={}, architecture=self._architecture, **self._model_options)
        fitting = sizing.trained_at_once(model, prompt_length, rows, length)
        return self.micro_batch_size or fitting

    def _eval_limit(self, corpus: TokenizedDataset) -> int:
        return self.eval_max_new_tokens or corpus.max_new_tokens

    def _micro_batch_size(self, corpus: TokenizedDataset) -> int:
        return self.prompts_at_once(corpus.prompt_length, *self.rows_of_a_prompt(corpus))

    @property
    def _unmasking(self) -> Unmasking | None:
        """How a diffusion model is decoded in evaluations."""
        return None

    @property
    def _start(self) -> Start:
        return open_start(str(self.model), self.revision, self.model_checksum)

    @property
    def _architecture(self) -> Architecture:
        return self.architecture if self.model is None else self._start.architecture

    @property
    def _tokenizer(self) -> Tokenizer:
        return byte_tokenizer() if self.model is None else self._start.tokenizer

    @property
    def _model_options(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "remat": self.remat, "mesh": make_mesh(self.mesh)}

    @property
    def _frozen(self) -> Decoder:
        """The starting checkpoint. Weights that are trained stay in float32."""
        options, stored_as = self._model_options, self.dtype if self.lora_rank else "float32"
        params = {} if self.model is None else self._start.model(stored_as, options["mesh"]).params
        return Decoder(params=params, architecture=self._architecture, **options)
