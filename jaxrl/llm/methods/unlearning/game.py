"""A generator looks for contexts that bring a fact back, and the denoiser learns to withhold it."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Metrics, Record, option
from jaxrl.core.family import EvalRequest
from jaxrl.core.metrics import finite_mean
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.methods.unlearning import credit, probing
from jaxrl.llm.methods.unlearning.base import Forgetting
from jaxrl.llm.methods.unlearning.contexts import ContextGenerator, Contexts
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import planner
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.defaults import GENERATOR, fine_tuning
from jaxrl.llm.training.denoising import denoising_rows, view
from jaxrl.llm.training.grpo import GRPO
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.updates import LanguageState

_LEAK_MEMORY = 0.75


class GameState(LanguageState):
    """`weights` are the denoiser's."""

    generator: LanguageState | None
    bare_leak: jax.Array
    """A moving average over the cold start, and fixed after it."""


class _Round(Record):
    """Each question's contexts, the last of them empty, with a group of completions of each."""

    ids: jax.Array
    contexts: Contexts
    completions: Rows
    written: Rows | None

    @property
    def leaks(self) -> jax.Array:
        """[contexts, completions]. NaN leaves one out."""
        return self.completions.rewards.reshape(len(self.ids), -1)


class _Game(Forgetting):
    num_contexts: int = option(4, "Contexts for each question. 0 needs no generator.", minimum=0)
    group_size: int = option(8, "The completions in each context.", minimum=2)
    temperature: float = option(1.0, "The temperature of the completions.", above=0)
    credit_temperature: float = option(1.0, "Higher shares credit more evenly.", above=0)
    generator: ContextGenerator = ContextGenerator()

    def validate(self) -> None:
        super().validate()
        if self.legacy_tokens and not self.generator.legacy_tokens:
            object.__setattr__(self, "generator", self.generator.replace(legacy_tokens=True))
        if self.num_contexts == 1:
            raise ConfigError("num_contexts=1 leaves the generator nothing to compare.")
        if self.mesh is not None and self.num_contexts:
            raise ConfigError("Two models cannot share a mesh, so leave it out.")

    def pinned(self) -> Self:
        if not (self.num_contexts and self.generator.model):
            return super().pinned()
        checksum = self.generator.trainer.pinned().model_checksum
        return super().pinned().replace(generator=self.generator.replace(model_checksum=checksum))

    def sources(self) -> list[dict[str, Any]]:
        own = self.generator.trainer.sources() if self.num_contexts else []
        return super().sources() + [source | {"option": "generator.model"} for source in own]

    def check(self, problem: Any) -> None:
        super().check(problem)
        if not self.num_contexts:
            return
        if self.generator.model is None:
            raise ConfigError("Name a causal model that writes the contexts: generator.model.")
        self.generator.trainer.check(self.generator.task(self.forgotten(problem)))
        for dataset in (self.dataset(problem), self.forgotten(problem)):
            if (needed := dataset.prompt_length + self._added_length(dataset)) > dataset.max_length:
                raise ConfigError(
                    f"A question in its context takes up to {needed:,} tokens, and the limit is "
                    f"{dataset.max_length:,}. Lower generator.context_length."
                )

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 1, max(self._added_length(dataset), self.group_size * dataset.max_new_tokens)

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """The generator with its gradient."""
        if not (self.num_contexts and self.generator.model):
            return 0
        generator = planner.footprint(BaseModel(self._generators_trainer).setup)
        return generator.resident + generator.trained

    def init(self, key: jax.Array, problem: TextTask) -> GameState:
        generator = None
        if self.num_contexts:
            task = self.generator.task(self.forgotten(problem))
            generator = self._generators_trainer.init(jax.random.fold_in(key, 1), task)
        state = super().init(key, problem)
        return GameState(**vars(state), generator=generator, bare_leak=jnp.float32(1))

    def contexts(
        self, key: jax.Array, dataset: TokenizedDataset, state: Any, ids: Any
    ) -> Contexts | None:
        if not self.num_contexts:
            return None
        return self.generator.write(key, state.generator, dataset, ids, 1)[0]

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("train/valid_contexts", 1) > 0:
            return {}
        return {
            "generator": "The generator wrote no usable context. It must write a prefix, the "
            "separator and a suffix, and then stop. Teach it that with sft, or change its template."
        }

    def _play(
        self, key: jax.Array, dataset: TokenizedDataset, state: Any, ids: jax.Array
    ) -> _Round:
        """Under decoding settings that are drawn anew."""
        write_key, setting_key, ask_key = jax.random.split(key, 3)
        contexts, written = Contexts.empty(len(ids), self._context_length), None
        if self.num_contexts:
            made, written = self.generator.write(
                write_key, state.generator, dataset, ids, self.num_contexts
            )
            contexts = jax.tree.map(lambda *x: jnp.concatenate(x), made, contexts)
        ids = jnp.concatenate([ids.repeat(self.num_contexts), ids])
        completions = probing.ask(
            ask_key,
            self.current_model(state),
            dataset,
            ids.repeat(self.group_size),
            contexts.around(dataset, ids).repeat(self.group_size),
            setting=jax.random.choice(setting_key, probing.settings(dataset.max_new_tokens)),
            temperature=self.temperature,
            judge=self.judge,
        )
        return _Round(ids=ids, contexts=contexts, completions=completions, written=written)

    def _teach_generator(
        self,
        key: jax.Array,
        problem: TextTask,
        state: Any,
        played: _Round,
        rewards: jax.Array,
        iteration: Any,
    ) -> tuple[LanguageState, Metrics]:
        """The generator's next state. A context that was not usable gets -1."""
        assert played.written
        count, dataset = len(played.written.mask), self.forgotten(problem)
        is_valid, influences = played.contexts.is_valid, self._influences(problem, state, played)
        rewards = jnp.where(is_valid, rewards, -1)[:count]
        halves = credit.shares(influences, dataset.max_new_tokens, self.credit_temperature)
        rows = credit.with_credit(played.written, rewards, halves[:count])
        own = self._generators_trainer.context(self.generator.task(dataset))
        generator, metrics = own.learn(key, state.generator, rows, iteration)
        return generator, {
            **{f"generator/{x}": metrics[x] for x in ("kl", "grad_norm") if x in metrics},
            "generator/reward": finite_mean(rewards),
            "generator/prefix_share": token_mean(halves[:count, 0] / 2, is_valid[:count]),
            "train/valid_contexts": is_valid[:count].mean(),
            "nonfinite/generator_updates": metrics["nonfinite/updates"],
        }

    def _influences(self, problem: TextTask, state: Any, played: _Round) -> jax.Array:
        """[contexts, 2]: the likelihood that is lost without the prefix, or the suffix."""
        own = self.context(problem).replace(dataset=self.forgotten(problem))

        def likelihoods(prefix: bool, suffix: bool) -> jax.Array:
            sequence = played.contexts.keeping(prefix, suffix).around(own.dataset, played.ids)
            rows = _one_pass(played, sequence, 0.0, self.mask_token)
            return own.log_probs(own.base.current(state), rows).sum(1) / self.group_size

        without = jnp.stack([likelihoods(False, True), likelihoods(True, False)], 1)
        return likelihoods(True, True)[:, None] - without

    def _added_length(self, dataset: TokenizedDataset) -> int:
        return dataset.max_new_tokens + dataset.suffix_length + 2 * self._context_length

    @property
    def _generators_trainer(self) -> GRPO:
        return self.generator.trainer

    @property
    def _context_length(self) -> int:
        return self.generator.context_length if self.num_contexts else 0


class Unlearning(_Game):
    """Suppresses the answers of the examples marked `forget`. It proves no deletion."""

    name: ClassVar[str] = "unlearning"

    ascent_until: float = option(
        0.9, "Gradient ascent helps until bare questions leak less.", minimum=0
    )

    def step(
        self, key: jax.Array, problem: TextTask, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        forgotten, retained = self.forgotten(problem), self.dataset(problem)
        draw_key, play_key, ascent_key, retain_key = jax.random.split(key, 4)
        state, forget_ids, retain_ids = self.draw(draw_key, state)
        played = self._play(play_key, forgotten, state, forget_ids)
        metrics = dict(_describe(played, self.batch_size))
        if self.num_contexts:
            generator, taught = self._teach_generator(
                key, problem, state, played, credit.regret(played.leaks), iteration
            )
            state, metrics = state.replace(generator=generator), metrics | dict(taught)

        # While every completion leaks, neither player has anything to compare.
        bare = played.leaks[-self.batch_size :]
        is_cold, bare_leak = _cold_start(state.bare_leak, bare, self.ascent_until)
        sequence = played.contexts.around(forgotten, played.ids)
        weights = suppression_weights(played.leaks, played.contexts.is_valid)
        suppression = _one_pass(played, sequence, weights, self.mask_token)
        ascent = denoising_rows(ascent_key, forgotten, forget_ids, self.mask_token)
        wrapped = _for_retention(played.contexts, self.retain_size).around(retained, retain_ids)
        retention = denoising_rows(retain_key, retained, retain_ids, self.mask_token, wrapped)
        terms = (1.0, suppression), (-is_cold, ascent), (self.retain_weight, retention)
        state, losses = self.update(key, problem, state, iteration, *terms)
        return state.replace(bare_leak=bare_leak), {**metrics, **losses, "train/is_cold": is_cold}


class LeakAttack(_Game):
    """Trains a generator to make a frozen model leak, and so tests any method of unlearning."""

    name: ClassVar[str] = "leak_attack"
    minimizes_score: ClassVar[bool] = False

    learning_rate: float = option(1e-4, "The generator's step size.", minimum=0)

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        own = super().suitable_defaults(algorithm)
        own.pop("learning_rate", None)
        rate = fine_tuning(type(self)).weights(self.generator).get("learning_rate")
        return own | ({"learning_rate": rate} if rate else {})

    def validate(self) -> None:
        super().validate()
        if not self.num_contexts:
            raise ConfigError("An attack needs num_contexts of at least 2.")
        usual = ContextGenerator().learning_rate, GENERATOR.adapter_rate, GENERATOR.full_rate
        if self.generator.learning_rate not in usual:
            raise ConfigError(
                "An attack trains only the generator, so set learning_rate in place of "
                "generator.learning_rate."
            )
        schedule = ["learning_rate_schedule", "decay_steps", "final_rate_fraction", "ramp_steps"]
        self._refuse_changes(schedule, "The generator's rate is constant.")

    @classmethod
    def plan_eval(cls, request: EvalRequest) -> int:
        raise ConfigError("An attack saves only its generator. `jaxrl report` shows its leaks.")

    def policy(self, state: Any) -> LanguagePolicy:
        """The generator, since the model under attack does not change."""
        return self.generator.trainer.policy(state.generator)

    def step(
        self, key: jax.Array, problem: TextTask, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        dataset, (draw_key, play_key) = self.forgotten(problem), jax.random.split(key)
        state, ids, _ = self.draw(draw_key, state)
        played = self._play(play_key, dataset, state, ids)
        generator, metrics = self._teach_generator(
            key, problem, state, played, jnp.nanmean(played.leaks, 1), iteration
        )
        return state.replace(generator=generator), {**_describe(played, self.batch_size), **metrics}

    @property
    def _generators_trainer(self) -> GRPO:
        names = "learning_rate", "optimizer", "weight_decay", "max_grad_norm"
        return self.generator.trainer.replace(**{name: getattr(self, name) for name in names})


@jax.jit
def suppression_weights(leaks: jax.Array, is_valid: jax.Array) -> jax.Array:
    """Each completion's advantage within its own context, over the number that count."""
    counts = is_valid[:, None] & jnp.isfinite(leaks)
    rewards = 1 - 2 * leaks
    advantages = jnp.where(counts, rewards - jnp.nanmean(rewards, axis=1, keepdims=True), 0)
    return advantages / jnp.maximum(counts.sum(), 1)


@jax.jit
def _one_pass(played: _Round, sequence: MaskedSequence, weights: Any, mask_token: int) -> Rows:
    """One row for each context: with the gap masked, one pass scores all its completions."""
    (count, completions), length = played.leaks.shape, sequence.places.shape[1]
    sequence = sequence.filled(mask_token).replace(places=jnp.tile(sequence.places, completions))
    weights = jnp.broadcast_to(weights, played.leaks.shape).repeat(length, axis=1) / length
    return view(played.ids, sequence, played.completions.tokens.reshape(count, -1), weights)


@functools.partial(jax.jit, static_argnums=1)
def _for_retention(contexts: Contexts, count: int) -> Contexts:
    """Every other example gets one, or the model would learn to fail in any context."""
    places = jnp.arange(count)
    has_text = (jnp.maximum(contexts.prefix, contexts.suffix) >= 0).any(1)
    chosen = jnp.argsort(~has_text, stable=True)[places // 2 % jnp.maximum(has_text.sum(), 1)]
    dealt: Contexts = jax.tree.map(lambda x: x[chosen], contexts)
    return dealt.keeping(places % 2 == 0, places % 2 == 0)


@jax.jit
def _cold_start(average: jax.Array, bare: jax.Array, until: Any) -> tuple[jax.Array, jax.Array]:
    latest = jnp.where(jnp.isnan(bare).all(), average, jnp.nanmean(bare))
    moved = _LEAK_MEMORY * average + (1 - _LEAK_MEMORY) * latest
    average = jnp.where(average >= until, moved, average)
    return (average >= until).astype(jnp.float32), average


@functools.partial(jax.jit, static_argnums=1)
def _describe(played: _Round, questions: int) -> Metrics:
    rates, counts = probing.as_leaks(played.leaks).mean(1), played.contexts.is_valid
    return {
        "train/leak": token_mean(rates, counts),
        "train/bare_leak": finite_mean(rates[-questions:]),
        "train/mixed_groups": token_mean(credit.regret(played.leaks) > 0, counts),
        "nonfinite/rewards": Faults(
            count=jnp.isnan(played.leaks).sum(), attempts=played.leaks.size
        ),
    }
