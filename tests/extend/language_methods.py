"""Two methods as a user would write them, from public names alone."""

import jax
import jax.numpy as jnp

from jaxrl.extend import llm, option


class RunningBaseline(llm.Reward):
    """Another reward, less the moving average of its earlier values."""

    method = "running_baseline"

    base: llm.Reward = llm.TaskReward()
    rate: float = option(0.5, "The latest iteration's weight in the average.", above=0, maximum=1)

    def init(self, key, context):
        return jnp.float32(0)

    def assess(self, key, context, rows):
        scores = self.base(key, context.dataset, rows)
        return rows.replace(rewards=scores - context.reward_state, notes={"score": scores})

    def observe(self, state, rows):
        mean = llm.token_mean(rows.notes["score"], rows.is_live)
        return state + self.rate * (mean.total / jnp.maximum(mean.weight, 1) - state)

    def reported(self, rows):
        return rows.notes["score"]

    def describe(self, rows):
        return {"baseline": llm.token_mean(rows.notes["score"] - rows.rewards, rows.is_live)}


class ReinforceLoss(llm.Loss):
    """Each token's negative log-probability, times its row's reward."""

    method = "reinforce"

    def __call__(self, log_probs, entropies, rows, totals):
        rewards = jnp.where(rows.is_live, rows.rewards, 0)[:, None]
        return totals.average(-rewards * log_probs, rows.mask, "token"), {}


class BestOfN(llm.LanguageTrainer):
    """Samples a few completions of each prompt, and imitates the one with the highest reward."""

    name = "best_of_n"
    score_metric = "eval/reward"

    num_samples: int = option(4, "The completions of each prompt.", minimum=2)
    reward: llm.Reward = llm.TaskReward()

    @property
    def objective(self):
        return llm.LikelihoodLoss()

    def rows_of_a_prompt(self, dataset):
        return self.num_samples, dataset.max_new_tokens

    def step(self, key, problem, state, iteration):
        context = self.context(problem)
        dataset, model = context.dataset, context.base.current(state)
        draw_key, sample_key, reward_key, learn_key = jax.random.split(key, 4)
        schedule, prompts = self.prompts.draw(draw_key, state.schedule, dataset, self.batch_size)
        rows = llm.complete(sample_key, model, dataset, prompts, group_size=self.num_samples)
        rewards = self.reward(reward_key, dataset, rows).reshape(-1, self.num_samples)
        is_best = jnp.arange(self.num_samples) == rewards.argmax(1, keepdims=True)
        best = rows.replace(mask=rows.mask & is_best.reshape(-1, 1))
        state, metrics = context.learn(learn_key, state, best, iteration)
        return state.replace(schedule=schedule), metrics | {"train/reward": rewards.mean()}

    def evaluate(self, key, problem, state):
        context = self.context(problem)
        return context.evaluate(key, context.base.current(state))
