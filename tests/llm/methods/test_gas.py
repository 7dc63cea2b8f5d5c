import collections
import itertools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxrl
from jaxrl import llm
from jaxrl.llm.methods.gas.jobs import JobTable
from jaxrl.llm.training.components import StepContext
from tests.llm.helpers import KEY, SMALL_MODEL, LowTokens, bare_rows

TASK = llm.TextTask(
    [{"prompt": f"p{x}", "answer": "a", "level": f"Grade-{5 * (x % 5)}"} for x in range(25)],
    [{"prompt": "q", "answer": "a"}],
)


def test_budgets_fall_with_the_level_and_slow_jobs_get_slack():
    levels = np.arange(5)
    assert llm.Budgets().of(levels, 1.0).tolist() == [8, 4, 2, 1, 1]
    assert llm.Budgets(decay=0).of(levels, 1.0).tolist() == [8] * 5
    assert (
        llm.Budgets().of(levels, 4.0).tolist()
        == llm.Budgets().of(levels, 99.0).tolist()
        == [16, 9, 5, 3, 2]
    )
    assert llm.Budgets().of(0, 0.01) == 4 and llm.Budgets(most=5).of(0, 1.0) == 5


def test_the_best_budgets_under_a_bound_on_the_error_fall_at_half_the_curvatures_rate():
    levels, growth = np.arange(5), 1.0
    bound = {"type": "eq", "fun": lambda x: np.exp(growth * levels + 2 * x).sum() - 5}
    best = scipy.optimize.minimize(lambda x: -x.sum(), np.zeros(5), constraints=bound, tol=1e-12).x
    assert np.polyfit(levels, best, 1)[0] == pytest.approx(-growth / 2, abs=1e-4)
    ours = llm.Budgets(base=256, decay=growth / 2, most=256).of(levels, 1.0)
    assert ours.tolist() == np.floor(256 * np.exp(best - best[0]) + 1e-3).tolist()


def test_mean_durations_follow_the_jobs_that_updates_use():
    table = JobTable.create(budgets := llm.Budgets(duration_rate=0.5), 2, 2, 2)
    for level, duration in [(0, 1.0), (1, 15.0)]:
        table, slot, _ = table.handed(jnp.int32(0), jnp.int32(level)).launched(budgets)
        table = table.finished(slot, 0.0, duration)
    table = table.updating(budgets)
    assert table.durations.tolist() == [1, 15, 8]
    *_, job = table.handed(jnp.int32(0), jnp.int32(1)).launched(budgets)
    assert job.deadline == int(8 * np.sqrt(15 / 8) * np.exp(-0.5))


class Serial(StepContext):
    """Each job's reward is its serial number."""

    def play(self, key, prompts, group_size):
        serial, ones = next(self.reward_state), np.ones((group_size, 1), np.float32)
        if self.trainer.scheduler.clock == "real":
            time.sleep(serial * 7 % 5 / 500)
        drawn = llm.Completions(
            tokens=ones.astype(np.int32), mask=ones > 0, log_probs=ones, entropies=ones
        )
        rows = llm.Rows.create(prompts, drawn)
        return rows.replace(rewards=rows.rewards + serial, version=rows.version + self.iteration)


def run_jobs(scheduler, iterations, restart_at=None):
    """Each used job's serial number, level and staleness, and the final queue."""
    grpo = llm.GRPO(scheduler=scheduler, prompts=llm.Curriculum(), batch_size=3, group_size=2)
    model, dataset = llm.Decoder(params={}, architecture=SMALL_MODEL), grpo.dataset(TASK)
    options = {**vars(grpo.context(TASK)), "model": model, "origin": None}
    blank = Serial(**options, reward_state=itertools.count(), iteration=0)
    queue, serials, used = scheduler.init(KEY, blank), itertools.count(), []
    for version, key in enumerate(jax.random.split(KEY, iterations)):
        if version == restart_at:
            scheduler.release(dataset)
        context = Serial(**options, reward_state=serials, iteration=version)
        queue, rows, _ = scheduler.collect(key, queue, context)
        found = rows.rewards, dataset.levels[rows.ids], version - rows.version
        used += zip(*(np.asarray(x)[::2].tolist() for x in found), strict=True)
    scheduler.release(dataset)
    return used, queue, next(serials)


@pytest.mark.parametrize("update_time", [0, 3, 200])
def test_no_job_is_late_lost_or_used_twice_whatever_its_duration(update_time):
    budgets = llm.Budgets(base=4, slack=1, most=4)
    scheduler = llm.Asynchronous(budgets=budgets, update_time=update_time, verifier_spread=2)
    used, queue, launched = run_jobs(scheduler, 25)
    waiting = queue.groups.rewards[queue.board.is_unused, 0].tolist()
    assert sorted([x[0] for x in used] + waiting) == list(range(launched))
    assert all(0 <= age <= [4, 2, 1, 0, 0][level] for _, level, age in used)
    assert max(x[2] for x in used) >= 2 and {x[1] for x in used} == set(range(5))


def test_with_no_budget_it_is_synchronous():
    used, _, launched = run_jobs(llm.Asynchronous(budgets=llm.Budgets(base=0, most=4)), 6)
    assert launched == 18 and [x[0] // 3 for x in used] == np.repeat(range(6), 3).tolist()
    assert not any(x[2] for x in used)


def test_real_workers_keep_the_same_rules_and_continue_from_a_saved_queue():
    scheduler = llm.Asynchronous(budgets=llm.Budgets(base=4, slack=1, most=4), clock="real")
    used, *_ = run_jobs(scheduler, 25, restart_at=12)
    assert len({x[0] for x in used}) == 75 and max(x[2] for x in used) >= 1
    assert all(0 <= age <= [4, 2, 1, 0, 0][level] for _, level, age in used)
    assert not any(x.name.startswith("jaxrl-rollout") for x in threading.enumerate())


def test_the_bandit_prefers_the_level_whose_rewards_vary_and_forgets_none():
    curriculum, dataset, rng = llm.Curriculum(), llm.GRPO().dataset(TASK), np.random.default_rng(0)
    bandit, drawn, rates = curriculum.init(KEY, dataset), [], np.array([1, 0.95, 0.5, 0.05, 0])
    blank = bare_rows([1] * 32, group=jnp.arange(32) // 8)
    for key in jax.random.split(KEY, 100):
        bandit, prompts = curriculum.draw(key, bandit, dataset, 4)
        drawn += (levels := dataset.levels[prompts.ids]).tolist()
        rewards = np.float32(rng.random(32) < rates[levels].repeat(8))
        bandit = curriculum.observe(bandit, blank.replace(prompts=prompts, rewards=rewards))
        assert curriculum.probabilities(bandit).min() >= 0.1 / 5
    assert drawn[:5] == [0, 1, 2, 3, 4] and collections.Counter(drawn).most_common()[0][0] == 2
    assert drawn.count(2) > 200 and bandit.signal[0] == bandit.signal[4] == 0


def test_the_bandits_sums_and_scores():
    curriculum, dataset = llm.Curriculum(discount=0.5), llm.GRPO().dataset(TASK)
    rows = bare_rows([1] * 4, group=jnp.zeros(4, int), rewards=jnp.array([1.0, 0, 0, 0]))
    rows = rows.replace(prompts=dataset.prompts(np.array([6])))
    bandit = curriculum.observe(curriculum.observe(curriculum.init(KEY, dataset), rows), rows)
    np.testing.assert_allclose([bandit.groups[1], bandit.signal[1]], [1.5, 1.5 * 0.75**0.5], 1e-6)
    scores = np.full(5, 1 + 0.3 * np.sqrt(np.log(2.5)))
    scores[1] = 0.75**0.5 + 0.3 * np.sqrt(np.log(2.5) / 1.5)
    expected = 0.9 * scipy.special.softmax(scores / 0.2) + 0.02
    np.testing.assert_allclose(curriculum.probabilities(bandit), expected, 1e-5)


class Broken(LowTokens):
    def __call__(self, key, dataset, rows):
        if threading.current_thread() is not threading.main_thread():
            raise OSError("in a worker")
        return super().__call__(key, dataset, rows)


@pytest.mark.slow(optimized=False)
def test_real_workers_learn_from_stale_replies_resume_and_pass_errors_on(tmp_path):
    gas = llm.GRPO(
        architecture=SMALL_MODEL,
        prompts=llm.Curriculum(),
        scheduler=llm.Asynchronous(clock="real", workers=2),
        reward=LowTokens(),
        batch_size=4,
        learning_rate=3e-3,
    )
    for iterations in (80, 160):
        result = jaxrl.train(gas, TASK, iterations=iterations, eval_every=10, workdir=tmp_path)
    rewards = result.curve("train/reward")[1]
    assert rewards[0] < -0.35 and rewards[-1] > -0.2 and result.curve("staleness")[1].mean() > 0.2
    assert result.curve("sampler_gap")[1].max() > 0.01
    with pytest.raises(OSError, match="in a worker"):
        jaxrl.train(gas.replace(reward=Broken()), TASK, iterations=2)
    assert not any(x.name.startswith("jaxrl-rollout") for x in threading.enumerate())


def test_threads_are_refused_on_a_mesh_within_one_process():
    gas = llm.GRPO(architecture=SMALL_MODEL, scheduler=llm.Asynchronous(clock="real"))
    gas.replace(mesh=(1, 1)).check(TASK)
    with pytest.raises(jaxrl.ConfigError, match="deadlock on a mesh"):
        gas.replace(mesh=(2, 1)).check(TASK)
