"""What our algorithms take from a source, and what would otherwise undo its training."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import trees
from jaxrl.core.problem import StaticProblem
from jaxrl.rl.transfer import transfer_of, with_arrays
from jaxrl.runner.plan import warm_start
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.sweep import Sweep
from tests.extend.ddpg import DDPG
from tests.test_conformance import CASES, MDP, MFPO, OFF_POLICY, PPO
from tests.toys import Aim, Clock, DiscreteAim

pytestmark = pytest.mark.usefixtures("unoptimized_programs")
ENV = Aim()


def transfer(algorithm, problem):
    return transfer_of(jax.tree.structure(algorithm), StaticProblem(problem))


def parts(names):
    """The fields that arrays lie in, down to each network."""
    return {name.partition("params")[0].partition(".moments")[0].rstrip(".") for name in names}


def untrained(algorithm, problem=ENV):
    return trees.zeros_like(transfer(algorithm, problem).policy)


def plan(algorithm, source, problem=ENV):
    sweep = Sweep.create(algorithm, problem, [0], {})
    budget = Budget(steps=None, iterations=100, eval_every=None)
    return warm_start.planned(source, sweep, budget, None, None)


def test_td3_takes_its_networks_and_not_its_noise_replay_or_optimisers():
    algorithm = CASES["td3"].algorithm
    found = transfer(algorithm, ENV)
    in_policy = {"learner.actor", "learner.actor.normalizer", "learner.target_actor_"}
    critics = {f"learner.critics.{x}" for x in ("online", "online.normalizer", "target_")}
    assert parts(found.in_policy(algorithm)) == in_policy
    assert parts(found.learned) == in_policy | critics


@pytest.mark.parametrize(
    ("name", "has_critic"), [("ppo", True), ("dqn", False), ("omd", False), ("ippo", True)]
)
def test_only_a_new_critic_gets_a_warm_up(name, has_critic):
    algorithm, problem = CASES[name].algorithm, CASES[name].problem
    start = plan(algorithm, untrained(algorithm, problem), problem)
    assert start.record["critic_warmup_steps"] == has_critic * 10 * algorithm.steps_on(problem)


def test_a_users_target_actor_follows_the_policy_without_any_code():
    found = transfer(DDPG(), ENV)
    assert found.routes["learner.target_actor_params.output.bias"] == "params.output.bias"


@pytest.mark.parametrize(
    ("algorithm", "problem", "message"),
    [
        (PPO.replace(actor=PPO.actor.replace(activation="elu")), ENV, "activation: tanh there"),
        (PPO.replace(actor=jaxrl.MLP(hidden_sizes=(3,))), ENV, r"hidden_sizes: .* \[3\] here"),
        (PPO.replace(actor_keys=None), ENV, r"observation: .*\['privileged', 'state'\] here"),
        (PPO.replace(normalize_observations=False), ENV, "enabled: True there"),
        (PPO, DiscreteAim(), "action_space: jaxrl.Box there, and jaxrl.Discrete here"),
        (PPO.replace(actor_keys=None), Clock(), r"action_space.low: \[10.0\] there"),
        (CASES["td3"].algorithm, ENV, "jaxrl.Actor there, and jaxrl.DeterministicActor here"),
    ],
)
def test_another_policy_is_refused_by_name(algorithm, problem, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        plan(algorithm, untrained(PPO), problem)


def test_values_on_another_grid_are_refused():
    policy = untrained(mfpo := MFPO.replace(critic_keys=("state",)))
    with pytest.raises(jaxrl.ConfigError, match=r"min_value=0.0, so min_value=-20"):
        plan(mfpo, policy)
    with pytest.raises(jaxrl.ConfigError, match="table is for gamma=0 "):
        plan(CASES["cvar_q"].algorithm, untrained(CASES["cvar_q"].algorithm, MDP), MDP)


def test_a_critic_with_another_activation_is_refused_though_its_shapes_fit():
    stored = jaxrl.load_result(Path(__file__).parents[1] / "promises/format_1/ppo")
    options, env = stored.config["algorithm"], jaxrl.envs.make(stored.config["env"]["name"])
    actor, critic = (
        jaxrl.MLP(hidden_sizes=options[x]["hidden_sizes"]) for x in ("actor", "critic")
    )
    source = jaxrl.InitFrom(stored, runs=[0])
    assert plan(jaxrl.PPO(actor=actor, critic=critic), source, env).record["kind"] == "run"
    with pytest.raises(
        jaxrl.ConfigError, match=r"critic.activation: tanh there, and elu here\nIts"
    ):
        plan(jaxrl.PPO(actor=actor, critic=critic.replace(activation="elu")), source, env)


def test_a_trained_policy_explores_from_the_first_step():
    td3 = jaxrl.TD3(**OFF_POLICY, exploration_std=0).for_fine_tuning()
    state, key = trees.zeros_like(transfer(td3, ENV).state.replace(slots=None)), jax.random.key(0)
    decision = td3.explorer(ENV, state, jnp.int32(0)).act(key, (), ENV.reset(key)[1], 0.0)
    assert decision.action == 15
    assert jaxrl.DQN(final_epsilon=0.25).for_fine_tuning().epsilon(jnp.int32(0)) == 0.25


def test_gorl_has_only_the_stages_that_were_asked_for():
    assert jaxrl.GoRL().for_fine_tuning().stage_starts == ()
    assert jaxrl.GoRL(stage_starts=(10**6,)).for_fine_tuning().stage_starts == (10**6,)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mfpo", "cvar_dqn"])
def test_values_keep_their_meaning_while_their_range_follows_the_returns(name):
    """The new task's returns widen the range during the warm-up, before any update."""
    changes = {"min_value": None, "max_value": None}
    algorithm = CASES[name].algorithm.replace(**changes)
    algorithm = algorithm.replace(**{"num_atoms" if name == "mfpo" else "grid_size": 201})
    policy = jaxrl.train(algorithm, ENV, iterations=60, progress=False).policy()

    class Costlier(Aim):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(reward=outcome.reward - 30)

    new, env = algorithm.for_fine_tuning().replace(warmup_steps=10**6), Costlier()
    state, key = jax.jit(lambda: new.init(jax.random.key(0), env))(), jax.random.key(1)
    state = with_arrays(state, transfer(new, env).from_policy(new, state, policy))
    step = jax.jit(lambda state, i: new.step(key, env, state, i)[0])
    after = new.policy(step(step(state, 0), 1))

    def value(one):
        observation = env.reset(key)[1]
        if name == "cvar_dqn":
            return one.replace(normalizer=policy.normalizer).mean_value(observation)
        return one.values(policy.values.critics.normalizer(observation), jnp.zeros(1))

    (old_low, old_high), (low, high) = new.value_range(policy), new.value_range(after)
    assert low < 1.3 * old_low and high >= old_high
    np.testing.assert_allclose(value(after), value(policy), atol=0.02 * (old_high - old_low))
