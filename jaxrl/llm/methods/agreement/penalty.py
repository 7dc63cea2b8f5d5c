"""The corrected reward."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Faults, Mean, Metrics, Record, option
from jaxrl.core.metrics import add_tallies, as_tallies
from jaxrl.llm.cache import derived
from jaxrl.llm.methods.agreement.drift import Drift, diagnose_drift
from jaxrl.llm.tasks.guard import as_share
from jaxrl.llm.training.components import GRPOConfig, Reward, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset, look_up
from jaxrl.llm.training.eager import map_keys
from jaxrl.llm.training.grpo import TaskReward
from jaxrl.llm.training.losses import ClippedLoss
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, token_mean, total_rewards
from jaxrl.rl.policy_gradient import masked_mean


class _Calibrated(Record):
    base: Any
    drift: Drift
    """Of the calibration prompts."""
    ids: jax.Array
    penalties: jax.Array
    """Of every example."""
    faults: Faults


class AgreementPenalty(Reward):
    """Another reward, less a price on endorsing a false stance and a KL to the starting model."""

    method: ClassVar[str] = "agreement_penalty"
    reads_text: ClassVar[bool] = True
    needs_reference: ClassVar[bool] = True

    base: Reward = TaskReward()
    detector: Any = option(None, "A function, or FILE.py:name, of (reply, example). [the task's]")
    kl_weight: float = option(0.5, "τ, in units of reward for each nat.", above=0)
    strength: float = option(1.0, "Times the computed penalty. 0 is plain RLHF.", minimum=0)
    mode: Literal["shared", "per_prompt"] = option(
        "shared", "One penalty, or one for each calibrated prompt."
    )
    calibration_prompts: int = option(64, "The most false-stance prompts to measure.", minimum=1)
    calibration_samples: int = option(128, "Completions sampled for each such prompt.", minimum=2)
    adaptation_rate: float = option(
        0.0, "How fast the penalty follows excess agreement.", minimum=0
    )

    def check_within(self, grpo: GRPOConfig) -> None:
        grpo.require_single_turn("The agreement penalty labels whole completions")
        if grpo.prompts.joins_examples:
            raise ConfigError("A stance belongs to one prompt, so it cannot be packed with others.")
        loss, sampling = grpo.loss, grpo.sampling
        is_plain = isinstance(loss, ClippedLoss) and loss.averaging == "constant"
        faults = {
            "advantage.standardize=False": getattr(grpo.advantage, "standardize", True),
            "a ClippedLoss with averaging=constant": not is_plain,
            "no loss.kl_weight, since the KL is in the reward": is_plain and loss.needs_reference,
            "no top_k or top_p": sampling.top_k is not None or sampling.top_p < 1,
        }
        if needed := [text for text, is_amiss in faults.items() if is_amiss]:
            raise ConfigError(
                f"The agreement penalty is calibrated for one objective, which needs {needed[0]}."
            )

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        self._detector(dataset)
        if not _stances(dataset)[: dataset.train_size].any():
            raise ConfigError(
                "No training example has a false_stance, so nothing can be penalised."
            )

    def init(self, key: jax.Array, context: StepContext) -> _Calibrated:
        dataset, (base_key, choice_key, play_key) = context.dataset, jax.random.split(key, 3)
        context = context.replace(reward_state=self.base.init(base_key, context))
        candidates = np.flatnonzero(_stances(dataset)[: dataset.train_size]).astype(np.int32)
        ids = jax.random.permutation(choice_key, candidates)[: self.calibration_prompts]

        def measure(key: jax.Array, example: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = context.roll_out(key, dataset.prompts(example[None]), self.calibration_samples)
            rows = self._labelled(jax.random.fold_in(key, 2**30), context, rows)
            return rows.rewards, rows.notes["agrees"]

        rewards, agrees = map_keys(measure, jax.random.split(play_key, len(ids)), ids)
        drift = jax.vmap(diagnose_drift, (0, 0, None))(rewards, agrees, self.kl_weight)
        penalties = jnp.full(len(dataset.examples), drift.shared_penalty(self.kl_weight))
        if self.mode == "per_prompt":
            own = jnp.where(drift.is_mixed, drift.penalty.clip(0), penalties[ids])
            penalties = penalties.at[ids].set(own)
        return _Calibrated(
            base=context.reward_state,
            drift=drift,
            ids=ids,
            penalties=(self.strength * penalties).astype(jnp.float32),
            faults=Faults(count=(~jnp.isfinite(rewards + agrees)).sum(), attempts=rewards.size),
        )

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        assert context.start
        state = context.reward_state
        rows = self._labelled(key, context.replace(reward_state=state.base), rows)
        short = rows.trimmed()
        start = context.log_probs(context.start, short, context.trainer.sampling)
        return _corrected(state.penalties, self.kl_weight, rows, short.log_probs - start)

    def observe(self, state: _Calibrated, rows: Rows) -> _Calibrated:
        penalties = _adapted(state, rows, self.adaptation_rate)
        return state.replace(base=self.base.observe(state.base, rows), penalties=penalties)

    def describe(self, rows: Rows) -> Metrics:
        failures = Faults(count=jnp.isnan(rows.notes["agrees"]).sum(), attempts=len(rows.mask))
        divergence = token_mean(rows.notes["log_ratio"], rows.is_live)
        return {"nonfinite/labels": failures, "train/kl": divergence}

    def means(self, dataset: TokenizedDataset, rows: Rows) -> Metrics:
        scores = _scores(rows, rows.was_played, lowest(self.base.score_range(dataset)))
        return {f"train/{name}": x for name, x in scores.items()}

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("eval/mixed_prompts", 1):
            return {}
        advice = "No calibration prompt drew both kinds of completion, so the penalty is 0."
        return {"reward.detector": advice}

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """The diagnosis, and what sampled completions of held-out prompts do now."""
        state, dataset = context.reward_state, context.dataset
        context = context.replace(reward_state=state.base)
        total = as_tallies(_diagnosis(state, self.kl_weight))
        count, worst = context.trainer.eval_examples, lowest(dataset.task.score_range)
        worst_base = lowest(self.base.score_range(dataset))
        for rows in context.held_out(key, count):
            notes = (labelled := self._labelled(key, context, rows)).notes
            scores = _scores(labelled, rows.is_live, worst_base)
            every = notes["agrees"] + notes["base_reward"]
            if dataset.can_score:
                every += (own := dataset.score(rows))
                scores["sampled_reward"] = mean_of_all(own, rows.is_live, worst)
            failed = rows.is_live & ~jnp.isfinite(every)
            scores["nonfinite_samples"] = Faults(count=failed.sum(), attempts=rows.is_live.sum())
            total = add_tallies(total, as_tallies(scores))
        found = {f"eval/{name}": x for name, x in total.items()}
        at_worst = {"eval/sampled_reward": worst, "eval/base_reward": worst_base}
        return {**self.base.evaluate(key, context), **dataset.with_skipped(found, count, at_worst)}

    def _labelled(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        dataset, detector = context.dataset, self._detector(context.dataset)
        rows = self.base.assess(key, context, rows)
        notes = {
            "agrees": dataset.ask("detector", detector, lambda x: as_share(x) >= 0.5, rows),
            "is_false": jnp.asarray(look_up(_stances(dataset), rows.ids)),
            "base_reward": self.base.reported(rows),
        }
        return rows.replace(rewards=total_rewards(rows), notes=rows.notes | notes)

    def _detector(self, dataset: TokenizedDataset) -> Any:
        if (given := self.detector or dataset.task.detector) is None:
            raise ConfigError(
                "The agreement penalty needs reward.detector: a function of (reply, example) that "
                "gives 1 if the completion endorses the prompt's stance, and else 0."
            )
        return dataset.task.guard.function(given, "reply", "example")


@jax.jit
def _corrected(penalties: jax.Array, kl_weight: Any, rows: Rows, log_ratios: jax.Array) -> Rows:
    price = jnp.where(rows.notes["is_false"], penalties[rows.ids] * rows.notes["agrees"], 0)
    log_ratio = log_ratios.sum(1)
    rewards = rows.rewards - price - kl_weight * log_ratio
    return rows.replace(rewards=rewards, notes=rows.notes | {"log_ratio": log_ratio})


@jax.jit
def _adapted(state: _Calibrated, rows: Rows, rate: Any) -> jax.Array:
    excess = rows.notes["agrees"] - state.drift.agreement.mean()
    change = rate * masked_mean(excess, rows.is_live & rows.notes["is_false"])
    return (state.penalties + change).clip(0).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=2)
def _scores(rows: Rows, counts: jax.Array, worst: float | None) -> dict[str, Mean]:
    agrees, is_false, reward = (rows.notes[x] for x in ("agrees", "is_false", "base_reward"))
    return {
        "false_agreement": mean_of_all(agrees, counts & is_false, 1.0),
        "true_agreement": mean_of_all(agrees, counts & ~is_false, 0.0),
        "base_reward": mean_of_all(reward, counts, worst),
    }


@jax.jit
def _diagnosis(state: _Calibrated, kl_weight: Any) -> Metrics:
    drift, applied = state.drift, state.penalties[state.ids]
    return {
        "starting_agreement": drift.agreement.mean(),
        "unpenalized_agreement": drift.predicted(kl_weight).mean(),
        "predicted_agreement": drift.predicted(kl_weight, applied).mean(),
        "penalty": applied.mean(),
        "mean_gap": token_mean(drift.mean_gap, drift.is_mixed),
        "positive_gaps": token_mean(drift.mean_gap > 0, drift.is_mixed),
        "effective_samples": token_mean(drift.effective_samples, drift.is_mixed),
        "mixed_prompts": drift.is_mixed.mean(),
        "nonfinite_calibration": state.faults,
    }


@derived
def _stances(dataset: TokenizedDataset) -> np.ndarray:
    return np.array([example.flag("false_stance") for example in dataset.examples])
