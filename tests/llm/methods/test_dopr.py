import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.core.metrics import to_numbers
from jaxrl.llm.training.prompt_samplers import PromptHistory
from tests.helpers import assert_trees_close
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, LowTokens, bare_rows, scripted_context

TASK = llm.TextTask(LETTERS[:6], LETTERS[6:])


def scripted(dopr, reward_of, steps):
    """All six prompts are probed at each step. `reward_of(id, n)` is a prompt's nth reward."""
    played, calls = [[] for _ in range(6)], []

    def play(prompts, count):
        ids = np.repeat(prompts.ids, count)
        for one in ids:
            played[one].append(reward_of(one, len(played[one])))
        rewards = np.float32([x for one in np.asarray(prompts.ids) for x in played[one][-count:]])
        calls.append(len(ids))
        serial = jnp.arange(sum(calls) - len(ids), sum(calls))[:, None]
        ones = jnp.ones(serial.shape)
        made = llm.Completions(tokens=serial, mask=ones > 0, log_probs=-ones, entropies=ones)
        return llm.Rows.create(prompts, made).replace(rewards=rewards)

    context = scripted_context(llm.GRPO(batch_size=6, group_size=4), TASK, play)
    state, outcomes = dopr.init(KEY, context), []
    for key in jax.random.split(KEY, steps):
        state, *outcome = dopr.collect(key, state, context)
        outcomes.append(outcome)
    return state.history, outcomes, calls


@pytest.mark.parametrize("reuse", [True, False])
def test_a_step_draws_its_budget_and_learns_from_one_prompts_group(reuse):
    dopr = llm.DoPR(reuse_probe=reuse)
    history, ((rows, _),), calls = scripted(dopr, lambda one, n: one, 1)
    assert calls == [6, 4 - reuse] and dopr.rollouts(6, 4) == sum(calls)
    assert (rows.tokens[:, 0] < 6).sum() == reuse and rows.group.tolist() == [0] * 4
    assert rows.rewards.tolist() == rows.ids.tolist() == [history.choices.argmax()] * 4
    assert history.choices.sum() == 1


def test_the_moving_moments():
    ids, rewards = np.array([0, 1, 0, 1, 1, 2]), np.float32([1, 5, 0, 5, np.nan, np.nan])
    history = PromptHistory.create(3).observe(ids, rewards, 0.3)
    np.testing.assert_allclose([history.mean, history.variance], [[0.7, 5, 0], [0.21, 0, 0]], 1e-6)
    assert history.is_visited.tolist() == [True, True, False]


def test_the_bonus_falls_with_choices_and_rises_with_relative_entropy():
    dopr, history = llm.DoPR(exploration_weight=1), PromptHistory.create(3)
    probes = bare_rows([1, 2, 2])
    scores = dopr.scores(history.replace(choices=jnp.array([0.0, 9, 0])), probes, 10)
    np.testing.assert_allclose(scores[:2], [0.77426, 0.24484], atol=1e-5)
    entropies = jnp.array([[3.0, np.nan], [1, 1], [2, 2]])
    plain, shifted = (
        dopr.scores(history, probes.replace(entropies=entropies + x), 10) for x in (0, 5)
    )
    gates = 1 / (1 + np.exp(-np.array([1, -1, 0]) / np.sqrt(2 / 3)))
    np.testing.assert_allclose([plain, shifted], [gates * np.sqrt(np.log(11))] * 2, rtol=1e-5)


def test_without_the_bonus_it_chooses_the_prompt_whose_reward_alternates():
    dopr = llm.DoPR(exploration_weight=0)
    _, outcomes, _ = scripted(dopr, lambda one, n: n % 2 if one == 4 else one % 2, 4)
    assert [rows.ids[0] for rows, _ in outcomes[1:]] == [4] * 3


def test_ties_are_broken_at_random_and_a_failed_probe_is_counted_and_never_chosen():
    dopr = llm.DoPR(exploration_weight=0)
    history, outcomes, _ = scripted(dopr, lambda one, n: np.nan if one < 2 else 1, 30)
    assert history.choices[:2].sum() == 0 and history.choices[2:].min() > 2
    expected = {"nonfinite/rewards": 2, "probe_reward": 2 / 3, "revisits": 0}
    assert to_numbers(outcomes[0][1]) == pytest.approx(expected)


class Fixed(llm.Rollout):
    """The same four replies, however they are asked for."""

    def __call__(self, key, model, dataset, prompts, *, group_size, **options):
        tokens = jnp.array([[5, 9], [80, 2], [200, 7], [31, 31]])[
            {1: np.s_[:1], 3: np.s_[1:], 4: np.s_[:]}[group_size]
        ]
        even = jnp.full(tokens.shape, -jnp.log(257))
        made = llm.Completions(tokens=tokens, mask=tokens > 0, log_probs=even, entropies=-even)
        return llm.Rows.create(prompts, made)


@pytest.mark.slow(optimized=False)
def test_with_one_probe_its_update_is_grpos():
    task = llm.TextTask(LETTERS[:1], LETTERS[1:])
    grpo = llm.GRPO(
        architecture=SMALL_MODEL, batch_size=1, group_size=4, rollout=Fixed(), reward=LowTokens()
    )
    ours, theirs = (
        jax.jit(lambda x=x: x.step(KEY, task, x.init(KEY, task), 0)[0].weights)()
        for x in (grpo.replace(scheduler=llm.DoPR()), grpo)
    )
    assert abs(theirs.moments.mu["embedding"]).max() > 1e-3
    assert_trees_close(ours, theirs, atol=1e-7)
