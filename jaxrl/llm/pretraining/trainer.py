"""Pretraining: next-token prediction on windows of packed documents."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Metrics, Record, lockstep, option, planned
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.metrics import finite_mean
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.models.pretrained import Pretrained, open_pretrained
from jaxrl.llm.models.tokenizer import BYTE_VOCABULARY, Tokenizer
from jaxrl.llm.pretraining import order, passes, scoring
from jaxrl.llm.pretraining.corpus import Corpus
from jaxrl.llm.pretraining.named_tokenizer import describe_tokenizer, open_tokenizer
from jaxrl.llm.pretraining.tokens import TokenizedCorpus, Windows, tokenize_corpus
from jaxrl.llm.training import defaults, planner, refusal
from jaxrl.llm.training.base_model import first_weights
from jaxrl.llm.training.descent import descend
from jaxrl.llm.training.model_config import ModelConfig, describe_passes
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.updates import Trainable
from jaxrl.nn.optimizer_options import ScheduleName

_CONTINUING = {"learning_rate": 1e-4}


class PretrainState(Record):
    """It holds no text, and no position in it."""

    weights: Trainable
    order_seed: jax.Array
    """With the iteration, it decides which windows are read."""


class Pretrain(ModelConfig):
    """Trains a language model to predict each next token of a corpus. Its steps are tokens."""

    name: ClassVar[str] = "pretrain"
    data_family: ClassVar[str | None] = "corpus"
    score_metric: ClassVar[str] = "eval/loss"
    minimizes_score: ClassVar[bool] = True
    score_options: ClassVar[tuple[str, ...]] = (
        "tokenizer",
        "model",
        "sequence_length",
        "eval_bytes",
    )
    adaptive_options: ClassVar[tuple[str, ...]] = tuple(_CONTINUING)
    optimizer_settings: ClassVar[dict[str, Any]] = {"per_leaf": True, "betas": (0.9, 0.95)}
    usual_architecture: ClassVar[Architecture] = Architecture(
        vocab_size=BYTE_VOCABULARY, hidden_size=128, mlp_size=384
    )

    architecture: Architecture = usual_architecture
    tokenizer: str | None = option(
        None, "A tokenizer's folder or hub name. It sets the vocabulary. [bytes]"
    )
    sequence_length: int = option(128, "The tokens of a window.", minimum=1)
    batch_size: int = option(32, "The windows of an iteration.", minimum=1)
    micro_batch_size: int | None = option(
        None, "The most windows in one pass. [by memory]", minimum=1
    )
    learning_rate: float = option(3e-3, "The optimiser's step size after the warm-up.", minimum=0)
    learning_rate_schedule: ScheduleName | Callable[[Any], Any] = option(
        "cosine",
        "How the rate falls after the warm-up: cosine or linear. From Python also an optax "
        "schedule, which gives the rate itself by the count of updates.",
    )
    ramp_steps: float = option(
        planned(122_880.0, steps=1_228_800), "The tokens of the warm-up.", minimum=0
    )
    decay_steps: float = option(
        planned(1_228_800.0, steps=1_228_800),
        "The tokens after which the rate has fallen, those of the warm-up among them.",
        minimum=0,
    )
    final_rate_fraction: float = option(
        0.1, "Share of the rate left after `decay_steps`.", minimum=0, maximum=1
    )
    weight_decay: float = option(0.01, "Decay of the matrices, times the rate.", minimum=0)
    eval_bytes: int = option(200_000, "The most held-out text to score in training.", minimum=1)

    def step(
        self, key: jax.Array, problem: Corpus, state: PretrainState, iteration: jax.Array
    ) -> tuple[PretrainState, Metrics]:
        batch, params = self._batch(problem, state.order_seed, iteration), state.weights.params
        loss, gradients = passes.gradient(params, self.frozen(), batch, self.steps_per_iteration)
        weights, metrics = descend(state.weights, gradients, True, self.optimizer_at(iteration))
        return state.replace(weights=weights), {"loss": finite_mean(loss), **metrics}

    def evaluate(self, key: jax.Array, problem: Corpus, state: PretrainState) -> Metrics:
        model, stream = self.frozen().replace(params=state.weights.params), self._tokens(problem)
        targets = scoring.scored_targets(problem, stream.held_out, self.eval_bytes)
        scored = scoring.windows_of(targets, self.sequence_length)
        return scoring.score(model, stream.held_out, scored, self.sequence_length, self.pass_size)

    def init(self, key: jax.Array, problem: Corpus) -> PretrainState:
        self.check_defaults()
        model_key, order_key = jax.random.split(key)
        params = first_weights(model_key, self._start(problem) or self._architecture, self.mesh)
        return PretrainState(
            weights=Trainable.create(params, self.make_optimizer()),
            order_seed=jax.random.bits(order_key, (2,), jnp.uint32),
        )

    def policy(self, state: PretrainState) -> LanguagePolicy:
        return LanguagePolicy(
            params=state.weights.params,
            architecture=self._architecture,
            tokenizer_files=tuple(self._tokenizer.files.items()),
            dtype=self.dtype,
            chat=None,
            base=None,
        )

    def elapsed(self, iteration: jax.Array) -> jax.Array:
        """The decay begins where the warm-up ends."""
        after = jnp.maximum(super().elapsed(iteration) - self.ramp_steps, 0)
        return after * (self.decay_steps / jnp.maximum(self.decay_steps - self.ramp_steps, 1))

    @property
    def steps_per_iteration(self) -> int:
        return self.batch_size * self.sequence_length

    @property
    def logging_points(self) -> int:
        return 10

    def validate(self) -> None:
        super().validate()
        if self.model is not None and self.tokenizer is not None:
            raise ConfigError(f"model={self.model} has its own tokenizer, so leave that unset.")
        if self.learning_rate_schedule == "warmup_cosine":
            raise ConfigError(
                "pretrain warms up over ramp_steps already. Use learning_rate_schedule=cosine."
            )

    def unused_options(self) -> list[str]:
        return super().unused_options() + ["weight_decay"] * (self.optimizer not in self._decaying)

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        return _CONTINUING if defaults.is_pretrained(self.model, self.revision) else {}

    def check(self, problem: Any) -> None:
        if not isinstance(problem, Corpus):
            raise ConfigError("pretrain trains on a corpus: envs.make('Corpus', path=...).")
        self._start(problem)
        architecture, length = self._architecture, self.sequence_length
        if not architecture.causal:
            raise ConfigError("pretrain predicts the next token, so it needs causal=True.")
        if architecture.length_limit(length) < length:
            raise ConfigError(
                f"sequence_length={length} is more than the {architecture.max_length} positions of "
                f"model={self.model}."
            )
        sharding.make_mesh(self.mesh)  # Refuses if the devices are too few.
        refusal.require_fit(self, type(self).plan, self._shorter())
        train, held_out = self._tokens(problem)
        if len(train) < length:
            raise ConfigError(
                f"{problem.origin} is too short: it has {len(train):,} tokens to train on, and a "
                f"window takes sequence_length={length}."
            )
        scoring.scored_targets(problem, held_out, self.eval_bytes)  # keep_best may leave none.

    def plan(self) -> planner.Plan:
        """How training fits the devices."""
        setup = planner.Setup(
            architecture=self._architecture,
            dtype=self.dtype,
            lora_rank=None,
            mesh=self.mesh,
            optimizer=jax.tree.structure(self.make_optimizer()),
            reference=None,
        )
        sizes = {"longest": self.sequence_length, "prompt_length": 0, "rows": self.batch_size}
        return planner.plan(planner.Job(setup=setup, remat=self.remat, draws=(), held=0, **sizes))

    @property
    def pass_size(self) -> int:
        """The windows of a pass, on all devices together."""
        most = passes.worthwhile(self.plan().rows, self._architecture, self.sequence_length)
        most = min(most, self.micro_batch_size or most)
        return passes.pass_size(self.batch_size, most, self.mesh[0] if self.mesh else 1)

    def frozen(self) -> Decoder:
        """The model without its weights."""
        return Decoder(
            params={},
            architecture=self._architecture,
            dtype=self.dtype,
            remat=self.plan().remat,
            mesh=sharding.make_mesh(self.mesh),
            delta_implementation=self.delta_implementation,
        )

    def describe_plan(self, problem: Corpus) -> str:
        return (
            f"A model of {self._architecture.num_parameters:,} weights, and a corpus of "
            f"{len(self._tokens(problem).train):,} tokens. "
            + describe_passes(self.plan(), f"{self.pass_size:,} windows")
        )

    def is_compiled(self, problem: Corpus) -> bool:
        return False

    def shardings(self, state: PretrainState) -> Any:
        mesh = sharding.make_mesh(self.mesh)
        return mesh and sharding.of_weights(mesh, self._architecture, state)

    def pinned(self) -> Self:
        return super().pinned() if self.model else self.replace(architecture=self._architecture)

    def sources(self) -> list[dict[str, Any]]:
        return [describe_tokenizer(self.tokenizer)] if self.tokenizer else super().sources()

    @contextlib.contextmanager
    def following(self, recorded: Sequence[Mapping[str, Any]]) -> Iterator[None]:
        open_tokenizer.cache_clear()
        with super().following(recorded), contextlib.ExitStack() as stack:
            stack.callback(open_tokenizer.cache_clear)
            yield

    @classmethod
    def plan_eval(cls, request: EvalRequest) -> int:
        return int(np.iinfo(np.int32).max)  # Every window.

    @classmethod
    def score_saved(cls, policy: Any, problem: Corpus, request: EvalRequest) -> Scores:
        return scoring.score_saved(policy, problem, request)

    def _batch(self, corpus: Corpus, seed: jax.Array, iteration: Any) -> list[Windows]:
        """Every process reads its own copy, since the seed and the iteration decide it."""
        stream, length = self._tokens(corpus).train, self.sequence_length
        count, size = self.batch_size, self.pass_size

        def read(seed: Any, iteration: Any) -> list[Windows]:
            words, first = np.asarray(seed).tolist(), int(iteration) * count
            starts = order.training_starts(words, first, count, len(stream), length)
            return passes.read(stream, starts, length, size)

        if is_concrete(seed, iteration):
            return read(lockstep.to_host(seed), iteration)
        return list(
            jax.pure_callback(read, read([0], 0), seed, iteration, vmap_method="sequential")
        )

    def _shorter(self) -> Iterator[str]:
        """The longest window that fits, if any does."""
        length = refusal.largest(
            lambda x: self.replace(sequence_length=x).plan().fits, self.sequence_length
        )
        yield from [f"sequence_length={length}"] * bool(length)

    def _start(self, holder: Corpus | None = None) -> Pretrained | None:
        if self.model is None:
            return None
        return open_pretrained(self.model, self.revision, self.model_checksum, holder)

    def _tokens(self, corpus: Corpus) -> TokenizedCorpus:
        return tokenize_corpus(corpus, self._tokenizer)

    @property
    def _tokenizer(self) -> Tokenizer:
        start = self._start()
        return start.tokenizer.for_documents() if start else open_tokenizer(self.tokenizer)

    @property
    def _architecture(self) -> Architecture:
        """From scratch, it has the tokenizer's vocabulary and room for a window."""
        if start := self._start():
            return start.architecture
        size = self.architecture.vocab_size
        if self.tokenizer is None and size not in (BYTE_VOCABULARY, Architecture().vocab_size):
            raise ConfigError(
                f"architecture.vocab_size={size} needs a tokenizer of that size, since bytes are "
                f"{BYTE_VOCABULARY} tokens. Name one with tokenizer."
            )
        length = max(self.architecture.max_length, self.sequence_length)
        return self.architecture.replace(vocab_size=self._tokenizer.vocab_size, max_length=length)
