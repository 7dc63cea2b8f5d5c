"""What every registered algorithm must do. A new one adds a `Case`."""

import dataclasses
import inspect
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import trees
from jaxrl.algorithm import Algorithm
from jaxrl.config import find_option, list_options, override
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.mean_field.learner import GameAlgorithm
from jaxrl.mean_field.model_free import ModelFreeLearner
from jaxrl.metrics import to_numbers
from jaxrl.problem import StaticProblem
from jaxrl.runner.layout import Batch
from jaxrl.runner.sweep import Sweep
from tests.control.test_gorl import DECODER
from tests.control.test_ppo import SMALL
from tests.control.test_recurrent_ppo import DELTA, RECURRENT
from tests.control.test_short_horizon import TINY
from tests.helpers import (
    assert_trees_close,
    assert_trees_equal,
    cpu_only,
    run_python,
    saved_arrays,
)
from tests.llm.helpers import LETTERS, SMALL_MODEL, LowTokens
from tests.mean_field.helpers import SMALL_GAMES, TINY_NETWORK
from tests.mean_field.test_baselines import TINY_IPPO, TINY_MOMD, TINY_RIPPO
from tests.pixels import test_pixel_sac
from tests.toys import Aim, Spot

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    algorithm: Algorithm
    signed: tuple[str, ...] = ()
    """The numeric options that may be negative."""
    unbroken: tuple[int, int] = (2, 4)
    """Two budgets between which it draws no new weights."""
    is_tabular: bool = False
    """No allowed rate makes it blow up, and every seed starts from the same table."""

    @property
    def problem(self):
        if self.reads_text:
            return TEXT
        if self.sees_frames:
            return FRAMES
        if not self.plays_a_game:
            return MDP if self.is_tabular else ENVIRONMENT
        return QUIET_GAME if self.is_tabular else NOISY_GAME

    @property
    def sees_frames(self):
        return isinstance(self.algorithm, jaxrl.PixelSAC)

    @property
    def reads_text(self):
        return isinstance(self.algorithm, LanguageTrainer)

    @property
    def plays_a_game(self):
        return isinstance(self.algorithm, GameAlgorithm)


class PoisonableReward(LowTokens):
    """Adds `_always` to every reward."""

    _always = 0.0

    def __call__(self, key, corpus, rows):
        always = jax.pure_callback(lambda: np.float32(self._always), jnp.float32(0))
        return super().__call__(key, corpus, rows) + always


LANGUAGE = {"architecture": SMALL_MODEL, "batch_size": 4}
OFF_POLICY = {
    **dict.fromkeys(("actor", "critic"), jaxrl.MLP(hidden_sizes=(8,), activation="silu")),
    "num_envs": 16,
    "unroll_length": 2,
    "num_updates": 4,
    "batch_size": 16,
    "replay_size": 100,
    "warmup_steps": 32,
    "learning_rate": 1e-2,
    "normalize_observations": True,
    "actor_keys": ("state",),
    "eval_episodes": 2,
}
PPO = SMALL.replace(actor_keys=("state",))
ENTROPY = ("target_entropy_per_dim",)
PAVE, CAPS = {"critic_regularizer": jaxrl.PAVE()}, {"actor_regularizer": jaxrl.CAPS()}
MFPO = jaxrl.MFPO(**OFF_POLICY, time_features=2, num_atoms=11, min_value=-20, max_value=5)
# The resumed run stops on the boundary, and the last iteration follows the refit.
STAGES = {"decoder": DECODER, "refit_steps": 1}
SHORT_HORIZON = {**TINY, "actor": OFF_POLICY["actor"], "actor_keys": ("state",)}
RISK = {"grid_size": 9, "alpha": 0.5, "eval_episodes": 4}
PIXELS = {**OFF_POLICY, **test_pixel_sac.TINY, "actor_keys": None}
MODEL, DISTANCE = {"model": test_pixel_sac.LAYER}, {"distance": test_pixel_sac.DISTANCE}
REPRESENTATIONS = {
    "pixel_sac": None,
    "dbc": jaxrl.DBC(**MODEL, probabilistic=True),
    "dbc_pamd": jaxrl.DBC(**MODEL, **DISTANCE),
    "simsr": jaxrl.SimSR(**MODEL, num_models=2),
    "simsr_pamd": jaxrl.SimSR(**MODEL, **DISTANCE, num_models=2),
    "mico": jaxrl.MICo(target_period=3),
}
CASES = {
    "ppo": Case(algorithm=PPO),
    "ppo_gru": Case(algorithm=RECURRENT.replace(actor_keys=("state",))),
    "ppo_delta": Case(algorithm=RECURRENT.replace(memory=DELTA, actor_keys=("state",))),
    "sac": Case(algorithm=jaxrl.SAC(**OFF_POLICY), signed=ENTROPY),
    "sac_caps": Case(algorithm=jaxrl.SAC(**OFF_POLICY, **CAPS), signed=ENTROPY),
    "sac_pave": Case(algorithm=jaxrl.SAC(**OFF_POLICY, **PAVE), signed=ENTROPY),
    "td3": Case(algorithm=jaxrl.TD3(**OFF_POLICY)),
    "td3_caps": Case(algorithm=jaxrl.TD3(**OFF_POLICY, **CAPS)),
    "td3_pave": Case(algorithm=jaxrl.TD3(**OFF_POLICY, **PAVE)),
    "mfpo": Case(
        algorithm=MFPO.replace(critic_keys=("state",)), signed=(*ENTROPY, "min_value", "max_value")
    ),
    "gorl": Case(
        algorithm=jaxrl.GoRL(learner=PPO, stage_starts=(2 * PPO.steps_per_iteration,), **STAGES),
        unbroken=(1, 2),
    ),
    "gorl_sac": Case(
        algorithm=jaxrl.GoRL(learner=jaxrl.SAC(**OFF_POLICY), stage_starts=(64,), **STAGES),
        signed=("learner.target_entropy_per_dim",),
        unbroken=(1, 2),
    ),
    "shac": Case(algorithm=jaxrl.SHAC(**SHORT_HORIZON)),
    "rfo": Case(algorithm=jaxrl.RFO(**SHORT_HORIZON)),
    **{
        name: Case(algorithm=jaxrl.PixelSAC(**PIXELS, representation=one), signed=ENTROPY)
        for name, one in REPRESENTATIONS.items()
    },
    "cvar_q": Case(algorithm=jaxrl.CVaRQ(**RISK, unroll_length=2), is_tabular=True),
    "cvar_dqn": Case(
        algorithm=jaxrl.CVaRDQN(
            **RISK,
            **{name: OFF_POLICY[name] for name in ("critic", "num_updates", "replay_size")},
            min_value=-40,
            max_value=1,
            warmup_steps=16,
            critic_keys=("state",),
        ),
        signed=("min_value",),
    ),
    "sft": Case(algorithm=jaxrl.SFT(**LANGUAGE)),
    "dpo": Case(algorithm=jaxrl.DPO(**LANGUAGE)),
    "grpo": Case(algorithm=jaxrl.GRPO(**LANGUAGE, group_size=4, reward=PoisonableReward())),
    "rspg": Case(algorithm=jaxrl.RSPG(**TINY_NETWORK, memory_size=4, num_envs=1)),
    "spg": Case(algorithm=jaxrl.SPG(**TINY_NETWORK, head="beta")),
    "ippo": Case(algorithm=TINY_IPPO),
    "rippo": Case(algorithm=TINY_RIPPO),
    "momd": Case(algorithm=TINY_MOMD),
    "fictitious_play": Case(
        algorithm=jaxrl.mean_field.FictitiousPlay(decay_power=0), is_tabular=True
    ),
    "omd": Case(algorithm=jaxrl.mean_field.OnlineMirrorDescent(), is_tabular=True),
}
# One of each kind of loop runs every time, and the others in the slow tier.
SLOW = CASES.keys() - {"ppo", "sac_caps", "rspg", "fictitious_play"}
GRID = {"seeds": range(4), "sweep": {"learning_rate": [0.0, 0.01]}, "runs_at_once": 8}


class Poisonable(jaxrl.Environment):
    """Adds the numbers in its state to the next reward and observation, once.

    It adds `_always` to every reward, and reads that as it runs, so one program serves all tests.
    """

    def __init__(self, inner):
        self.inner, self._always = inner, 0.0
        self.action_space, self.episode_length = inner.action_space, inner.episode_length
        self.frame_stack = getattr(inner, "frame_stack", 1)

    def reset(self, key):
        state, observation = self.inner.reset(key)
        return {"inner": state, "reward_poison": 0.0, "observation_poison": 0.0}, observation

    def step(self, key, state, action):
        inner, outcome = self.inner.step(key, state["inner"], action)
        always = jax.pure_callback(lambda: np.float32(self._always), jnp.float32(0))
        outcome = outcome.replace(
            reward=outcome.reward + state["reward_poison"] + always,
            observation=jax.tree.map(
                lambda x: x if x.dtype == jnp.uint8 else x + state["observation_poison"],
                outcome.observation,
            ),
        )
        return {"inner": inner, "reward_poison": 0.0, "observation_poison": 0.0}, outcome


class PoisonableMDP(jaxrl.envs.TabularMDP):
    """Its observations are whole numbers, so only its rewards can be poisoned."""

    _always = 0.0

    def reset(self, key):
        state, observation = super().reset(key)
        return {"inner": state, "reward_poison": 0.0}, observation

    def step(self, key, state, action):
        inner, outcome = super().step(key, state["inner"], action)
        always = jax.pure_callback(lambda: np.float32(self._always), jnp.float32(0))
        outcome = outcome.replace(reward=outcome.reward + state["reward_poison"] + always)
        return {"inner": inner, "reward_poison": 0.0}, outcome


class PoisonableGame(jaxrl.envs.LinearQuadratic):
    """Adds `_always` to every reward."""

    _always = 0.0

    def reward(self, state, action, now, after):
        always = jax.pure_callback(lambda: np.float32(self._always), jnp.float32(0))
        return super().reward(state, action, now, after) + always

    def terminal_reward(self, *arguments):
        return self.reward(*arguments)


ENVIRONMENT, FRAMES = Poisonable(Aim()), Poisonable(Spot())
MDP = PoisonableMDP(np.full((3, 2, 3), 1 / 3), [[-1, 1], [2, 0], [-2, -1]], 0.5, episode_length=4)
TEXT = jaxrl.llm.TextTask(LETTERS)
NOISY_GAME = PoisonableGame(**SMALL_GAMES["LinearQuadratic"])
QUIET_GAME = NOISY_GAME.replace(common_noise=False)


def weights(policy):
    return getattr(policy, "params", policy)


def play_through(policy, observations):
    """The actions of a policy with a memory, along a made-up episode with a reward of -1 a step."""

    def act(carry, observation):
        decision = policy.act(None, carry, observation, -1.0)
        return decision.carry, decision.action

    return jax.lax.scan(act, policy.initial_carry(), observations)[1]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES],
)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def traced_step(case):
    kind = type(case.algorithm)
    with mock.patch.object(kind, "step", autospec=True, side_effect=kind.step) as step:
        yield step


@pytest.fixture(scope="module")
def sweep(case, traced_step, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    return jaxrl.train(case.algorithm, case.problem, iterations=4, workdir=workdir, **GRID)


def test_every_registered_algorithm_has_a_case():
    assert CASES.keys() == ALGORITHMS.keys()
    for name, case in CASES.items():
        assert case.algorithm.label == default_algorithm(name).label == name


def test_chunks_a_restore_and_new_float_options_trace_once(case, sweep, traced_step, tmp_path):
    for iterations in (3, 5):
        jaxrl.train(case.algorithm, case.problem, iterations=iterations, workdir=tmp_path, **GRID)
    changed = override(case.algorithm, {"learning_rate": 0.5})
    jaxrl.train(changed, case.problem, steps=1, seeds=range(8), runs_at_once=8)
    assert traced_step.call_count == 1


def test_a_step_keeps_the_states_structure_dtypes_and_weak_types(case):
    key, algorithm = jax.random.key(0), case.algorithm
    state = jax.eval_shape(lambda: algorithm.init(key, case.problem))
    step = type(algorithm).step
    step = getattr(step, "side_effect", step)  # This trace is not the runner's, so is not counted.
    after = jax.eval_shape(lambda s: step(algorithm, key, case.problem, s, jnp.int32(0))[0], state)
    assert after == state


def test_a_member_of_a_sweep_matches_its_solo_run(case, sweep):
    run = sweep.runs[5]
    assert (run.seed, run.overrides) == (2, {"learning_rate": 0.01})
    algorithm = override(case.algorithm, run.overrides)
    solo = jaxrl.train(algorithm, case.problem, iterations=4, seeds=[2])
    assert_trees_close(weights(solo.policy()), weights(sweep.policy(5)), atol=1e-5)


def test_a_member_with_rate_zero_keeps_its_first_weights(case, sweep):
    shorter, longer = (
        jaxrl.train(case.algorithm, case.problem, iterations=count, **GRID)
        for count in case.unbroken
    )
    assert_trees_equal(weights(shorter.policy(0)), weights(longer.policy(0)))
    for other in (shorter.policy(1), longer.policy(3 if case.is_tabular else 2)):
        with pytest.raises(AssertionError, match="not equal"):
            assert_trees_equal(weights(other), weights(longer.policy(0)))


@cpu_only
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(case, sweep, tmp_path):
    for iterations in (2, 4):
        jaxrl.train(case.algorithm, case.problem, iterations=iterations, workdir=tmp_path, **GRID)
    assert_trees_equal(saved_arrays(tmp_path), saved_arrays(sweep.workdir))
    assert (tmp_path / "metrics.jsonl").read_text() == (sweep.workdir / "metrics.jsonl").read_text()


@cpu_only
def test_evaluating_less_often_leaves_the_weights_the_same(case, sweep):
    rarely = jaxrl.train(case.algorithm, case.problem, iterations=4, eval_every=3, **GRID)
    assert [row["iteration"] for row in rarely.metrics if row["run"] == 1] == [0, 3, 4]
    assert_trees_equal(rarely.policy(1), sweep.policy(1))


def test_an_export_acts_like_the_live_policy_in_a_new_process(case, sweep):
    live = jaxrl.train(case.algorithm, case.problem, iterations=4, **GRID).policy(1)
    if case.reads_text:
        observations = jnp.arange(48).reshape(16, 3)
        expected, call = (
            live.model(observations)[..., :8] * 10,
            "(policy.model(arrays)[..., :8] * 10)",
        )
    elif not case.plays_a_game:
        _, observations = jax.vmap(case.problem.reset)(jax.random.split(jax.random.key(1), 16))
        observations = jnp.arange(16) % 3 if case.is_tabular else observations
        if jax.tree.leaves(live.initial_carry()):
            expected, call = play_through(live, observations), "play_through(policy, arrays)"
        else:
            expected, call = live(observations), "policy(inputs)"
    else:
        observations = jnp.array([[0.2], [0.7], [0.4]])
        expected = jax.lax.scan(live.table, live.initial_carry(), observations)[1]
        call = "jax.lax.scan(policy.table, policy.initial_carry(), arrays)[1]"
    script = f"""
import json, sys, jax, jaxrl
policy, inputs = jaxrl.load_policy(sys.argv[1]), json.loads(sys.argv[2])
arrays = jax.tree.map(jax.numpy.array, inputs, is_leaf=lambda x: isinstance(x, list))
{inspect.getsource(play_through)}
print(json.dumps({call}.tolist()))
assert "mujoco" not in sys.modules
"""
    as_text = json.dumps(jax.tree.map(lambda x: x.tolist(), observations))
    printed = run_python("-c", script, sweep.workdir / "policies" / "run_1.npz", as_text)
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(json.loads(printed), expected, rtol=0, atol=1e-5)


def test_one_nan_or_infinity_is_counted_and_touches_nothing_else(case, monkeypatch):
    batch = Batch(members=Sweep.create(case.algorithm, range(8), {}).members, width=8)
    program, inputs = batch.program(StaticProblem(case.problem)), batch.inputs()
    if case.reads_text:
        assert_an_update_from_poisoned_weights_is_skipped(program, inputs)
        return
    if case.plays_a_game:
        assert_a_poisoned_iteration_is_counted_and_left_out(case, program, inputs, monkeypatch)
        return

    def step(place=None, poison=None):
        start = program.init(*inputs)
        leaves = [
            leaf.at[0, 3].set(poison) if name.endswith(f"episode.env_state.{place}") else leaf
            for name, leaf in trees.named_leaves(start).items()
        ]
        poisoned = jax.tree.unflatten(jax.tree.structure(start), leaves)
        return program.advance(*inputs, poisoned, np.int32(0), np.int32(1))

    clean = step()
    observes_floats = not (case.is_tabular or case.sees_frames)
    for place in ("reward_poison", "observation_poison")[: 1 + observes_floats]:
        for poison in (np.nan, np.inf):
            after = step(place, poison)
            leaves = jax.tree.leaves(after.state)
            assert all(
                np.isfinite(x).all() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)
            )
            numbers = to_numbers(_member(after.tallies, 0))
            skipped = 0 if case.is_tabular else numbers["nonfinite/updates"]
            assert (numbers["nonfinite/transitions"], skipped) == (1, 0)
            assert_trees_equal(
                *(case.algorithm.policy(_member(x.state, 1)) for x in (after, clean))
            )


def assert_an_update_from_poisoned_weights_is_skipped(program, inputs):
    """Tokens are whole numbers, so only the model can bring a NaN to given text."""

    def step(poison):
        start = program.init(*inputs)
        params = start.state.weights.params
        params["final_norm"] = params["final_norm"].at[0, 3].add(poison)
        first = _member(start.state.weights, 0)
        return first, program.advance(*inputs, start, np.int32(0), np.int32(1))

    _, clean = step(0)
    for poison in (np.nan, np.inf):
        first, after = step(poison)
        assert_trees_equal(_member(after.state.weights, 0), first)
        assert to_numbers(_member(after.tallies, 0))["nonfinite/updates"] == 1
        assert_trees_equal(_member(after, 1), _member(clean, 1))


def assert_a_poisoned_iteration_is_counted_and_left_out(case, program, inputs, monkeypatch):
    """A game keeps no episodes between iterations, so there is no single step to poison."""
    first = weights(case.algorithm.policy(_member(program.init(*inputs).state, 0)))
    for poison in (np.nan, np.inf):
        monkeypatch.setattr(PoisonableGame, "_always", poison)
        after = _member(
            program.advance(*inputs, program.init(*inputs), np.int32(0), np.int32(1)), 0
        )
        assert trees.all_finite(after.state)
        assert_trees_equal(weights(case.algorithm.policy(after.state)), first)
        numbers = to_numbers(after.tallies)
        if isinstance(case.algorithm, ModelFreeLearner):
            assert numbers["nonfinite/transitions"] == case.algorithm.steps_per_iteration
        else:
            assert numbers["nonfinite/updates"] == 1


def test_rewards_that_are_always_nan_fail_with_the_run_and_the_step(case, monkeypatch):
    case.algorithm.check(case.problem)  # A game is tried out once, and passes while it is sound.
    if case.reads_text and not isinstance(case.algorithm, jaxrl.GRPO):
        pytest.skip("It learns without rewards.")
    source = PoisonableReward if case.reads_text else case.problem
    monkeypatch.setattr(PoisonableGame if case.plays_a_game else source, "_always", np.nan)
    # A game's exact score already fails at the start.
    step = 0 if case.plays_a_game else 5 * case.algorithm.steps_per_iteration
    with pytest.raises(jaxrl.DivergedError, match=rf"Run 0 \(seed 7\) did at step {step}: NaN"):
        jaxrl.train(case.algorithm, case.problem, iterations=100, seeds=[7])


def test_a_run_that_blows_up_is_marked_and_the_others_go_on(case):
    if case.is_tabular:
        pytest.skip("No allowed rate blows a table up.")
    grid = {**GRID, "sweep": {"learning_rate": [1e30, 0.01]}}
    mixed = jaxrl.train(case.algorithm, case.problem, iterations=8, **grid)
    assert [run.status for run in mixed.runs] == ["diverged", "ok"] * 4
    healthy = jaxrl.train(case.algorithm, case.problem, iterations=8, **GRID)
    assert_trees_close(mixed.policy(1), healthy.policy(1), atol=1e-5)


def test_every_numeric_option_refuses_nonsense_by_name(case):
    numeric = [one.name for one in list_options(case.algorithm) if one.annotation in (int, float)]
    assert find_option(case.algorithm, "learning_rate").name in numeric
    for name in numeric:
        for value in (-np.inf if name in case.signed else -1, np.nan, np.inf, "3", None):
            with pytest.raises(jaxrl.ConfigError, match=name.rpartition(".")[2]):
                override(case.algorithm, {name: value})


def _member(tree, index):
    def pick(x):
        return x[index] if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)[index]

    return jax.tree.map(pick, tree)
