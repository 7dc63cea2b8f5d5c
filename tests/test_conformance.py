"""What every registered algorithm must do. A new one adds a `Case`."""

import dataclasses
import functools
import inspect
import json
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import trees
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.metrics import to_numbers
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.llm.training.model_config import ModelConfig
from jaxrl.mean_field.learner import GameAlgorithm
from jaxrl.mean_field.model_free import ModelFreeLearner
from jaxrl.testing import _member, _weights
from tests.control.diffsim.test_short_horizon import TINY
from tests.control.gorl.test_gorl import DECODER
from tests.control.pixels import test_pixel_sac
from tests.control.ppo.test_ppo import SMALL
from tests.control.ppo.test_recurrent_ppo import DELTA, RECURRENT
from tests.helpers import (
    assert_trees_equal,
    run_python,
)
from tests.llm.helpers import CHECKPOINTS, LETTERS, SMALL_MODEL, LowTokens
from tests.llm.methods import cases
from tests.mean_field.helpers import SMALL_GAMES, TINY_NETWORK
from tests.mean_field.test_baselines import TINY_IPPO, TINY_MOMD, TINY_RIPPO
from tests.toys import Aim, DiscreteAim, Spot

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

    task: object = None
    """Where the usual one of its kind does not fit."""

    @property
    def problem(self):
        if self.task:
            return self.task
        if isinstance(self.algorithm, CompiledGRPO):
            return cases.task_of(self.algorithm)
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
        return isinstance(self.algorithm, ModelConfig)

    @property
    def plays_a_game(self):
        return isinstance(self.algorithm, GameAlgorithm)


def poison_of(source):
    """Read by a name that no fingerprint follows, so that it reaches a program that is compiled."""
    read = operator.attrgetter("_always")
    return jax.pure_callback(lambda: np.float32(read(source)), jnp.float32(0))


class PoisonableReward(LowTokens):
    """Adds `_always` to every reward."""

    _always = 0.0

    def __call__(self, key, dataset, rows):
        always = poison_of(self)
        return super().__call__(key, dataset, rows) + always


class CompiledGRPO(jaxrl.GRPO):
    """Parts that read text call back to Python, which shows that they are pure functions too."""

    def is_compiled(self, problem):
        return True


def compiled(algorithm):
    """The same for a trainer of another class."""
    members = {"is_compiled": CompiledGRPO.is_compiled, "__module__": __name__}
    return type(f"Compiled{type(algorithm).__name__}", (type(algorithm),), members)(
        **vars(algorithm)
    )


LANGUAGE = {"architecture": SMALL_MODEL, "batch_size": 4}
GRPO = jaxrl.GRPO(**LANGUAGE, group_size=4, reward=PoisonableReward())
DIFFUSION = {**LANGUAGE, "max_new_tokens": 2, "eval_examples": 2}
FORGETTING = {**DIFFUSION, "retain_size": 4, "judge": cases.gives_away}
GAME = {
    **FORGETTING,
    "num_contexts": 2,
    "group_size": 4,
    "generator": cases.AnyContext(
        model=str(CHECKPOINTS / "llama"), max_new_tokens=4, context_length=4, template="{prompt}"
    ),
}
SELF_REWARDING = jaxrl.llm.SelfRewarding(
    **LANGUAGE,
    round_prompts=4,
    num_samples=3,
    max_new_tokens=3,
    judge=jaxrl.llm.SelfJudge(function=cases.plainness),
)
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
    "dqn": Case(
        algorithm=jaxrl.DQN(**{k: x for k, x in OFF_POLICY.items() if "actor" not in k}),
        task=DiscreteAim(),
    ),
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
    "pretrain": Case(
        algorithm=compiled(jaxrl.llm.Pretrain(**LANGUAGE, sequence_length=8)),
        task=jaxrl.llm.Corpus(f"{x['prompt']} is {x['answer']}." for x in LETTERS),
    ),
    "sft": Case(algorithm=jaxrl.SFT(**LANGUAGE)),
    "dpo": Case(algorithm=jaxrl.DPO(**LANGUAGE)),
    "grpo": Case(algorithm=GRPO),
    **{
        name: Case(
            algorithm=CompiledGRPO(**vars(cases.small(name))),
            signed=("scheduler.failure_reward", "scheduler.success_reward"),
        )
        for name, entry in ALGORITHMS.items()
        if entry.load().host
    },
    "denoising": Case(algorithm=jaxrl.llm.Denoising(**DIFFUSION)),
    "agrpo": Case(algorithm=jaxrl.llm.AGRPO(**DIFFUSION, group_size=4, reward=GRPO.reward)),
    "diffu_grpo": Case(
        algorithm=jaxrl.llm.DiffuGRPO(**DIFFUSION, group_size=4, reward=GRPO.reward, num_epochs=2)
    ),
    "unlearning": Case(algorithm=compiled(jaxrl.llm.Unlearning(**GAME)), task=cases.SECRETS),
    "leak_attack": Case(algorithm=compiled(jaxrl.llm.LeakAttack(**GAME)), task=cases.SECRETS),
    "gradient_ascent": Case(
        algorithm=compiled(jaxrl.llm.GradientAscent(**FORGETTING)), task=cases.SECRETS
    ),
    # Their resumed runs stop between two stages.
    "tms": Case(algorithm=jaxrl.llm.TMS(**LANGUAGE, teacher_steps=8, num_checkpoints=2)),
    "temporal_sr": Case(algorithm=compiled(SELF_REWARDING.replace(batch_size=2))),
    "self_rewarding": Case(
        algorithm=compiled(SELF_REWARDING.replace(anchored=False, looks_ahead=False))
    ),
    "dco": Case(algorithm=jaxrl.llm.DCO(**LANGUAGE), task=jaxrl.llm.TextTask(cases.ALIGNED)),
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
# Every case gets the checks that compile nothing each time, and one of each kind of loop gets all.
WHOLLY_QUICK = {"ppo", "sac_caps", "rspg", "fictitious_play"}
UNCOMPILED = (
    "test_a_step_keeps_the_states_structure_dtypes_and_weak_types",
    "test_every_numeric_option_refuses_nonsense_by_name",
    "test_the_policy_acts_without_privileged_entries",
)


class PoisonableMDP(jaxrl.envs.TabularMDP):
    """Its observations are whole numbers, so only its rewards can be poisoned."""

    _always = 0.0

    def reset(self, key):
        state, observation = super().reset(key)
        return {"inner": state, "reward_poison": 0.0}, observation

    def step(self, key, state, action):
        inner, outcome = super().step(key, state["inner"], action)
        always = poison_of(self)
        outcome = outcome.replace(reward=outcome.reward + state["reward_poison"] + always)
        return {"inner": inner, "reward_poison": 0.0}, outcome


class PoisonableGame(jaxrl.envs.LinearQuadratic):
    """Adds `_always` to every reward."""

    _always = 0.0

    def reward(self, state, action, now, after):
        always = poison_of(self)
        return super().reward(state, action, now, after) + always

    def terminal_reward(self, *arguments):
        return self.reward(*arguments)


ENVIRONMENT, FRAMES = Aim(), Spot()
MDP = PoisonableMDP(np.full((3, 2, 3), 1 / 3), [[-1, 1], [2, 0], [-2, -1]], 0.5, episode_length=4)
TEXT = jaxrl.llm.TextTask(LETTERS)
NOISY_GAME = PoisonableGame(**SMALL_GAMES["LinearQuadratic"])
QUIET_GAME = NOISY_GAME.replace(common_noise=False)


def play_through(policy, observations, rewards=None):
    """The actions of a policy with a memory, along a made-up episode with a reward of -1 a step."""

    def act(carry, now):
        decision = policy.act(None, carry, now[0], -1.0 if rewards is None else now[1])
        return decision.carry, decision.action

    return jax.lax.scan(act, policy.initial_carry(), (observations, rewards))[1]


def test_every_registered_algorithm_has_a_case():
    assert CASES.keys() == ALGORITHMS.keys()
    for name, case in CASES.items():
        assert case.algorithm.label == default_algorithm(name).label == name


class OnEnvironments(jaxrl.testing.Conformance):
    """The suite that users get, and what only the built-in policies promise."""

    _huge_rate = 1e30

    def probe(self, policy):
        """Some inputs, what the policy makes of them, and how to compute that again."""
        _, observations = jax.vmap(self.problem.reset)(jax.random.split(jax.random.key(1), 16))
        observations = jnp.arange(16) % 3 if self.problem is MDP else observations
        if jax.tree.leaves(policy.initial_carry()):
            return observations, play_through(policy, observations), "play_through(policy, arrays)"
        return observations, policy(observations), "policy(inputs)"

    def test_an_export_acts_like_the_live_policy_in_a_new_process(self):
        workdir = self._shared().workdir
        observations, expected, call = self.probe(self._train(iterations=4).policy(1))
        script = f"""
import json, sys, jax, jaxrl
policy, inputs = jaxrl.load_policy(sys.argv[1]), json.loads(sys.argv[2])
arrays = jax.tree.map(jax.numpy.array, inputs, is_leaf=lambda x: isinstance(x, list))
{inspect.getsource(play_through)}
print(json.dumps({call}.tolist()))
assert "mujoco" not in sys.modules
"""
        as_text = json.dumps(jax.tree.map(lambda x: x.tolist(), observations))
        printed = run_python("-c", script, workdir / "policies" / "run_1.npz", as_text)
        assert np.std(expected) > 0.01
        np.testing.assert_allclose(json.loads(printed), expected, rtol=0, atol=1e-5)

    def observations(self, policy):
        return self.probe(policy)[0]

    def test_jax_export_acts_like_the_policy(self, tmp_path):
        policy = self._shared().result.policy(1)
        observations = policy.observed(self.observations(policy))
        path = jaxrl.export_policy(policy, self.problem, tmp_path / "policy")
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        if not jax.tree.leaves(policy.initial_carry()):
            np.testing.assert_allclose(exported.call(observations), policy(observations), 0, 1e-5)
            return
        # The second of two agents starts again halfway, and both from a carry of nonsense.
        steps = jax.tree.map(lambda x: jnp.stack([x[:8], jnp.tile(x[:4].T, 2).T], 1), observations)
        carry = [
            jnp.full((2, *x.shape), 3, x.dtype) for x in jax.tree.leaves(policy.initial_carry())
        ]
        firsts = np.array([[time == 0, time % 4 == 0] for time in range(8)])

        def act(carry, now):
            return exported.call(now[0], -jnp.ones(2), now[1], carry)[::-1]

        actions = jax.lax.scan(act, carry, (steps, firsts))[1]
        rewards = -jnp.minimum(jnp.arange(8.0), 1)
        expected = play_through(policy, jax.tree.map(lambda x: x[:8], observations), rewards)
        np.testing.assert_allclose(actions[:, 0], expected, 0, 1e-5)
        np.testing.assert_allclose(actions[4:, 1], expected[:4], 0, 1e-5)


class OnTheirOwnProblem(OnEnvironments):
    """These problems can be poisoned as they are."""

    @classmethod
    def _task(cls):
        return cls.problem


class Tabular(OnTheirOwnProblem):
    """Every seed starts from the same table."""

    def _run_that_starts_elsewhere(self):
        return 3

    def test_a_run_that_blows_up_is_marked_and_the_others_go_on(self):
        pytest.skip("No allowed rate blows a table up.")


class OnText(OnTheirOwnProblem):
    dropped_updates = "nonfinite/updates"

    def learner(self, state):
        return state

    def probe(self, policy):
        tokens = jnp.arange(48).reshape(16, 3)
        return tokens, policy.model(tokens)[..., :8] * 10, "(policy.model(arrays)[..., :8] * 10)"

    def _source_of_rewards(self):
        if not (hasattr(self.algorithm, "group_size") or hasattr(self.algorithm, "num_samples")):
            pytest.skip("It learns without rewards.")
        source = (
            PoisonableReward
            if getattr(self.algorithm, "reward", 0) == GRPO.reward
            else cases.Poison
        )
        return source, super()._source_of_rewards()[1]

    def test_jax_export_acts_like_the_policy(self, tmp_path):
        with pytest.raises(jaxrl.ConfigError, match="exported for transformers"):
            jaxrl.export_policy(self._shared().result.policy(1), self.problem, tmp_path / "policy")

    def test_one_nan_or_infinity_is_counted_and_touches_nothing_else(self):
        """Tokens are whole numbers, so only the model can bring a NaN to given text."""
        program, inputs = self._program()

        def step(poison):
            start = program.init(*inputs)
            params = self.learner(start.state).weights.params
            params["final_norm"] = params["final_norm"].at[0, 3].add(poison)
            first = _member(self.learner(start.state).weights, 0)
            return first, program.advance(*inputs, start, np.int32(0), np.int32(1))

        _, clean = step(0)
        for poison in (np.nan, np.inf):
            first, after = step(poison)
            assert_trees_equal(_member(self.learner(after.state).weights, 0), first)
            updates = math.prod(
                getattr(self.algorithm, x, 1) for x in ("num_epochs", "num_minibatches")
            )
            assert to_numbers(_member(after.tallies, 0))[self.dropped_updates] == updates
            assert_trees_equal(_member(after, 1), _member(clean, 1))


class OnAttacks(OnText):
    """Only the generator learns, and every seed starts it from the same checkpoint."""

    dropped_updates = "nonfinite/generator_updates"

    def learner(self, state):
        return state.generator

    def _run_that_starts_elsewhere(self):
        return 3


class OnGames(OnTheirOwnProblem):
    def probe(self, policy):
        public = jnp.array([[0.2], [0.7], [0.4]])
        tables = jax.lax.scan(policy.table, policy.initial_carry(), public)[1]
        return public, tables, "jax.lax.scan(policy.table, policy.initial_carry(), arrays)[1]"

    def observations(self, policy):
        public = jnp.linspace(0, 1, 8)[:, None][:, : getattr(policy, "observation_size", 0)]
        return {"state": jnp.arange(8) % 3, "public": public}

    def _source_of_rewards(self):
        return PoisonableGame, 0  # A game's exact score already fails at the start.

    def test_one_nan_or_infinity_is_counted_and_touches_nothing_else(self, monkeypatch):
        """A game keeps no episodes between iterations, so there is no single step to poison."""
        (program, inputs), algorithm = self._program(), self.algorithm
        first = _weights(algorithm.policy(_member(program.init(*inputs).state, 0)))
        for poison in (np.nan, np.inf):
            monkeypatch.setattr(PoisonableGame, "_always", poison)
            after = _member(
                program.advance(*inputs, program.init(*inputs), np.int32(0), np.int32(1)), 0
            )
            assert trees.all_finite(after.state)
            assert_trees_equal(_weights(algorithm.policy(after.state)), first)
            numbers = to_numbers(after.tallies)
            if isinstance(algorithm, ModelFreeLearner):
                assert numbers["nonfinite/transitions"] == algorithm.steps_per_iteration
            else:
                assert numbers["nonfinite/updates"] == 1


def as_slow(test):
    """A copy, since a mark on the function would reach every suite."""
    return pytest.mark.slow(functools.wraps(test)(lambda *given, **more: test(*given, **more)))


def suite_of(name, case):
    kinds = {OnGames: case.plays_a_game, Tabular: case.is_tabular}
    kinds |= {OnAttacks: name == "leak_attack", OnText: case.reads_text}
    bases = tuple(kind for kind, applies in kinds.items() if applies) or (OnEnvironments,)
    members = {"algorithm": case.algorithm, "problem": case.problem, "signed": case.signed}
    suite = type(f"Test_{name}", bases, members | {"_unbroken": case.unbroken})
    for test in (x for x in dir(suite) if x.startswith("test_") and x not in UNCOMPILED):
        if name not in WHOLLY_QUICK:
            setattr(suite, test, as_slow(getattr(suite, test)))
    return suite


globals().update({f"Test_{name}": suite_of(name, case) for name, case in CASES.items()})
