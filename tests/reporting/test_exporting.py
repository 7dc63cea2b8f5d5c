import functools
import json
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core import Decision, trees
from jaxrl.experiments import cli
from jaxrl.nn.normalizer import Moments, ObservationNormalizer
from jaxrl.risk.policies import TabularCVaRPolicy
from jaxrl.rl.actors import Actor
from tests.promises import stored
from tests.toys import Aim, Clock, Constant, DiscreteAim

STEPS, AGENTS = 200, 3
slow = pytest.mark.slow(optimized=False)


def as_if_trained(policy, scale=0.1):
    """Moves every weight, since a short run leaves biases and last layers near zero."""
    random = np.random.default_rng(0)

    def move(path, x):
        if path[-1] == jax.tree_util.GetAttrKey("probabilities"):
            return np.float32(random.dirichlet(np.ones(x.shape[-1]), x.shape[:-1]))
        if "params" not in jax.tree_util.keystr(path):
            return x
        return np.float32(x + scale * random.normal(size=x.shape))

    return jax.tree.map_with_path(move, policy)


def observations_for(policy, example):
    """With the axes [step, agent], spread as the policy's normaliser expects, and beyond."""
    random = np.random.default_rng(1)
    parts = jax.tree.leaves(policy, is_leaf=lambda x: isinstance(x, ObservationNormalizer))
    moments = next((x.moments for x in parts if isinstance(x, ObservationNormalizer)), {})
    states = len(policy.q_values) if isinstance(policy, TabularCVaRPolicy) else 4

    def draw(name, x):
        shape = (STEPS, AGENTS, *x.shape)
        if x.dtype.kind in "iu":
            return random.integers(0, 256 if x.dtype == np.uint8 else states, shape).astype(x.dtype)
        noise = np.float32(random.standard_t(3, shape))
        return np.asarray(moments[name].denormalize(noise)) if name in moments else noise

    leaves = [draw(name, x) for name, x in trees.named_leaves(example).items()]
    return jax.tree.unflatten(jax.tree.structure(example), leaves)


@jax.jit
def play(policy, observations, rewards, firsts):
    """One agent's actions and carries, from the policy itself."""

    def act(carry, now):
        observation, reward, is_first = now
        carry = trees.select(is_first, policy.initial_carry(), carry)
        decision = policy.act(None, carry, observation, jnp.where(is_first, 0, reward))
        return decision.carry, (decision.action, jax.tree.leaves(decision.carry))

    return jax.lax.scan(act, policy.initial_carry(), (observations, rewards, firsts))[1]


def check_onnx(path, policy, observations):
    """Over whole episodes: one agent never starts again, and each starts from nonsense."""
    onnx.checker.check_model(path, full_check=True)
    rewards = np.random.default_rng(2).uniform(-1, 1, (STEPS, AGENTS)).astype(np.float32)
    firsts = np.arange(STEPS)[:, None] % [STEPS, 7, 50] == 0
    expected = jax.vmap(play, (None, 1, 1, 1), 1)(policy, observations, rewards, firsts)
    actions, carries = jax.tree.map(np.asarray, expected)
    assert len(np.unique(actions)) > 1

    session = onnxruntime.InferenceSession(path)
    first = trees.named_leaves({"carry": policy.initial_carry()})
    carry = {name: np.full((AGENTS, *x.shape), 3, x.dtype) for name, x in first.items()}
    named = observations if isinstance(observations, dict) else {"observation": observations}
    series = named | {"reward": rewards, "is_first": firsts}
    for step in range(STEPS):
        known = {name: x[step] for name, x in series.items()} | carry
        feed = {x.name: known[x.name] for x in session.get_inputs()}
        action, *after = session.run(["action", *(f"next_{name}" for name in carry)], feed)
        np.testing.assert_allclose(action, actions[step], 0, 1e-5, strict=True)
        carry = dict(zip(carry, after, strict=True))
        for ours, theirs in zip(after, carries, strict=True):
            np.testing.assert_allclose(ours, theirs[step], 1e-5, 1e-5, strict=True)
    return session


def names(arguments):
    return [x.name for x in arguments]


def metadata(session):
    return {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}


def unpacked(name, folder):
    stored.unpack(stored.archives()[f"format_1/{name}"], folder)
    return folder / "run"


QUICK = "ppo_sweep ppo_gru ppo_delta td3_caps dqn mfpo gorl rfo pixel_sac cvar_q cvar_dqn rspg"
SLOW = "sac_stopped shac gorl_sac dbc_pamd simsr spg ippo rippo momd fictitious_play omd"


@pytest.mark.parametrize(
    "name", [*QUICK.split(), *(pytest.param(x, marks=slow) for x in SLOW.split())]
)
def test_onnxruntime_acts_like_each_kind_of_policy(name, tmp_path):
    policy = as_if_trained(jaxrl.load_result(unpacked(name, tmp_path)).policy(0), scale=0.3)
    path = jaxrl.export_policy(policy, tmp_path / "policy.onnx")
    check_onnx(path, policy, observations_for(policy, policy.example_observation()))


@slow
def test_mfpo_seeds_the_same_noise_at_zero_and_at_subnormal_numbers(tmp_path):
    policy = jaxrl.load_result(unpacked("mfpo", tmp_path)).policy(0)
    session = onnxruntime.InferenceSession(jaxrl.export_policy(policy, tmp_path / "policy.onnx"))
    observations = np.float32([[0, -0.0], [1e-40, 0.3], [-1e-42, 1], [2e-38, -1]])
    (actions,) = session.run(None, {"observation": observations})
    np.testing.assert_allclose(actions, policy(observations), 0, 1e-5)


class Asymmetric(Aim):
    privileged_keys = ("privileged",)


def untrained(algorithm, env):
    """Its policy at full size, with the statistics of `Aim`'s badly scaled observations."""
    policy = jax.jit(lambda key: algorithm.policy(algorithm.init(key, env)))(jax.random.key(0))

    def settle(x):
        if getattr(x, "dtype", None) == np.bool_:
            return np.True_  # GoRL's decoder is fitted.
        if isinstance(x, Moments) and isinstance(env, Aim):
            return x.replace(mean=x.mean + 100, variance=x.variance * 1e-4)
        return x

    return jax.tree.map(settle, policy, is_leaf=lambda x: isinstance(x, Moments))


_REPLAY = {"replay_size": 10_000, "warmup_steps": 1000, "normalize_observations": True}
FULL_SIZE = {
    "ppo": lambda: jaxrl.PPO(actor=jaxrl.MLP(hidden_sizes=(512, 256, 128), activation="elu")),
    "sac": lambda: jaxrl.SAC(**_REPLAY),
    "mfpo": lambda: jaxrl.MFPO(**_REPLAY, min_value=-20, max_value=5, critic_keys=("state",)),
    "mfpo without candidates": lambda: jaxrl.MFPO(
        **_REPLAY, min_value=-20, max_value=5, eval_candidates=1
    ),
    "rfo": jaxrl.RFO,
    "gru": jaxrl.RecurrentPPO,
    **{
        rule: lambda rule=rule: jaxrl.RecurrentPPO(memory=jaxrl.DeltaMemory(rule=rule))
        for rule in ("dn", "gdn", "kda", "pdn", "pgdn", "pkda")
    },
    **{
        kind: lambda kind=kind: jaxrl.GoRL(decoder=jaxrl.ActionDecoder(kind=kind))
        for kind in ("flow", "diffusion", "gaussian")
    },
}


@slow
@pytest.mark.parametrize("name", FULL_SIZE)
def test_an_asymmetric_policy_of_full_size_takes_only_the_actors_entries(name, tmp_path):
    algorithm = FULL_SIZE[name]()
    policy = as_if_trained(untrained(algorithm, Asymmetric()), scale=0.03)
    path = jaxrl.export_policy(policy, Asymmetric(), tmp_path / "policy.onnx")
    session = check_onnx(path, policy, observations_for(policy, {"state": np.zeros(2)}))
    assert "privileged" not in names(session.get_inputs())


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _new_actor(env, network, keys):
    observation = env.reset(jax.random.key(0))[1]
    normalizer = ObservationNormalizer.create(observation, keys, enabled=True)
    batch = jax.vmap(env.reset)(jax.random.split(jax.random.key(1), 50))[1]
    normalizer = normalizer.update(batch, jnp.ones(50, bool))
    return Actor.create(jax.random.key(2), network, normalizer, observation, env.action_space)


def actor(env, network=None, keys=("state",)):
    policy = _new_actor(env, network or jaxrl.MLP(hidden_sizes=(8,)), keys)
    return as_if_trained(policy, scale=0.3)


@pytest.fixture(scope="module")
def aiming():
    return actor(Aim())


def test_the_graph_of_an_actor_is_plain(aiming, tmp_path):
    path = jaxrl.export_policy(aiming, Aim(), tmp_path / "new" / "POLICY.ONNX")
    session = check_onnx(path, aiming, observations_for(aiming, {"state": np.zeros(2)}))
    ends = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [
        ("state", "tensor(float)", ["batch", 2]),
        ("action", "tensor(float)", ["batch", 1]),
    ]
    assert metadata(session) == {"action_low": [10], "action_high": [20]}
    model = onnx.load(path)
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 13)]
    assert model.ir_version == 7
    operators = "Sub Div Max Min MatMul Add Tanh MatMul Add Tanh Mul Add Identity"
    assert [x.op_type for x in model.graph.node] == operators.split()


def test_a_discrete_action_is_an_index(tmp_path):
    policy = actor(DiscreteAim(), keys=None)
    path = jaxrl.export_policy(policy, DiscreteAim(), tmp_path / "policy.onnx")
    session = check_onnx(path, policy, observations_for(policy, policy.example_observation()))
    assert names(session.get_inputs()) == ["privileged", "state"]
    assert metadata(session) == {"num_actions": 5}


@pytest.mark.parametrize("problem", [Aim(), None])
def test_stablehlo_takes_only_the_actors_entries(aiming, problem, tmp_path):
    path = jaxrl.export_policy(aiming, problem, tmp_path / "policy.stablehlo")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    seen = {"state": np.float32([[100.01, 99.99], [100, 100.02]])}
    whole = seen | {"privileged": np.ones((2, 1))}
    np.testing.assert_allclose(exported.call(seen), aiming(whole), 0, 1e-5)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        x = nn.Dense(24)(inputs["state"]).reshape(1, 6, 4)
        x = nn.max_pool(nn.Conv(4, (3,))(x), (2,), (2,))
        return nn.LayerNorm()(x + nn.MultiHeadAttention(num_heads=2)(x)).ravel()


class OwnNetwork(jaxrl.Network):
    def init(self, key, inputs):
        return Attention().init(key, inputs)

    def apply(self, params, inputs):
        return Attention().apply(params, inputs)


@slow
def test_a_users_network_is_exported_without_the_entries_that_it_ignores(tmp_path):
    policy = actor(Aim(), OwnNetwork(), keys=None)
    path = jaxrl.export_policy(policy, Aim(), tmp_path / "policy.onnx")
    session = check_onnx(path, policy, observations_for(policy, policy.example_observation()))
    assert names(session.get_inputs()) == ["state"]


def test_the_items_of_a_tuple_have_the_same_names_without_the_task(tmp_path):
    observation, space = (jnp.ones(2), jnp.ones(1)), jaxrl.Discrete(size=2)
    normalizer = ObservationNormalizer.create(observation, None, True)
    policy = Actor.create(jax.random.key(0), jaxrl.MLP(), normalizer, observation, space)
    session = onnxruntime.InferenceSession(jaxrl.export_policy(policy, tmp_path / "policy.onnx"))
    assert names(session.get_inputs()) == ["observation.0", "observation.1"]


class Summing(jaxrl.Policy):
    """Adds up its observations' entries, from 10."""

    def initial_carry(self):
        return {"total": jnp.float32(10)}

    def act(self, key, carry, observation, reward):
        total = carry["total"] + sum(x.sum() for x in jax.tree.leaves(observation))
        return Decision(action=total[None], carry={"total": total})

    def batch_shape(self, observation):
        return ()


@pytest.mark.parametrize(
    ("observe", "inputs"),
    [
        (lambda x: x, ["observation"]),
        (lambda x: (x, {"a": x}), ["observation.0", "observation.1.a"]),
        (lambda x: {"action": x, "leg": {"hip": x}}, ["observation.action", "leg.hip"]),
    ],
)
def test_inputs_are_named_and_the_first_carry_is_recorded(observe, inputs, tmp_path):
    class Observed(Clock):
        def reset(self, key):
            return (), observe(jnp.ones(2))

        def step(self, key, state, action):
            return (), jaxrl.TimeStep(observation=self.reset(key)[1], reward=action[0])

    path = jaxrl.export_policy(Summing(), Observed(), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(path)
    assert names(session.get_inputs()) == [*inputs, "is_first", "carry.total"]
    assert names(session.get_outputs()) == ["action", "next_carry.total"]
    assert metadata(session) == {"action_low": [-1], "action_high": [1], "initial_carry.total": 10}
    feed = {name: np.ones((2, 2), np.float32) for name in inputs}
    feed |= {"is_first": np.array([True, False]), "carry.total": np.float32([5, 5])}
    assert session.run(None, feed)[1].tolist() == [10 + 2 * len(inputs), 5 + 2 * len(inputs)]


class Sorting(Summing):
    def act(self, key, carry, observation, reward):
        return Decision(action=jnp.sort(observation)[:1], carry=carry)


class Drawing(Summing):
    def initial_carry(self):
        return jax.random.key(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Summing(), Clock(), "policy.pt"), r"\.pt names no format\. Use \.onnx, or \.stablehlo"),
        ((Summing(), Clock(), "policy.onnx.gz"), r"\.gz names no format"),
        ((Summing(), Clock()), "Name the file to write"),
        ((Summing(), "policy.onnx"), "Summing does not know the shapes of its observations"),
        ((Sorting(), Clock(), "policy.onnx"), "primitive `sort`.*as .stablehlo"),
        ((Drawing(), Clock(), "policy.onnx"), "takes or gives numbers of type key"),
        (("run_0.npz", "policy.onnx"), "A str is no policy"),
        ((Summing(), "Pendulum-v1", "policy.onnx"), "not an Environment"),
    ],
)
def test_a_refusal_leaves_the_old_file_alone(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.onnx").write_text("old")
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.export_policy(*arguments)
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"policy.onnx": "old"}


def test_only_onnx_files_need_onnx(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    policy = Constant(action=np.ones(1))
    with pytest.raises(jaxrl.ConfigError, match=r'pip install "\.\[onnx\]"'):
        jaxrl.export_policy(policy, Clock(), tmp_path / "policy.onnx")
    assert jaxrl.export_policy(policy, Clock(), tmp_path / "policy.stablehlo").exists()


def test_a_tabular_games_stablehlo_takes_its_empty_public_observation(tmp_path):
    policy = as_if_trained(jaxrl.load_result(unpacked("omd", tmp_path)).policy(0))
    path = jaxrl.export_policy(policy, envs.make("BeachBar"), tmp_path / "policy.stablehlo")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    observation = {"state": np.arange(4, dtype=np.int32), "public": np.zeros((4, 0), np.float32)}
    memory = np.zeros(4, np.float32), np.ones(4, bool), [np.zeros(4, np.int32)]
    expected = policy.probabilities[0].argmax(-1)
    assert exported.call(observation, *memory)[0].tolist() == expected.tolist()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert cli.run(["export", *line.split()]) == status
        return "".join(capsys.readouterr())

    return run


def test_the_command_exports_a_run_or_a_file(command, tmp_path):
    run = unpacked("cvar_q", tmp_path)
    policy = jaxrl.load_result(run).policy(0).with_alpha(1.0)
    assert command("run --alpha=1 --out=a.onnx") == "Wrote a.onnx\n"
    session = check_onnx("a.onnx", policy, observations_for(policy, np.int32(0)))
    assert metadata(session)["initial_carry.position"] == 0
    command("run/policies/run_0.npz --alpha=1 --out=b.onnx")
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


@slow
def test_a_run_on_ones_own_task_is_exported_without_naming_it(command):
    algorithm = jaxrl.PPO(num_envs=8, unroll_length=8, batch_size=32, learning_rate=0.01)
    policy = jaxrl.train(algorithm, Asymmetric(), iterations=3, workdir="run").policy(0)
    command("run --out=policy.onnx")
    session = check_onnx("policy.onnx", policy, observations_for(policy, {"state": np.zeros(2)}))
    assert names(session.get_inputs()) == ["state"]
    assert metadata(session) == {"action_low": [10], "action_high": [20]}
    assert "is not built in" in command("run --set=env.size=2", status=2)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("own.npz --out=policy.tflite", 2, ".tflite names no format"),
        ("own.npz --merge", 2, "--merge applies to a language model"),
        ("missing.npz", 1, "Could not read missing.npz"),
        ("own.npz --run=1", 2, "--run applies to a run directory"),
        ("own.npz", 2, "Name its task, with --env"),
        ("", 2, "Name one run directory. Usage: jaxrl export WORKDIR|POLICY.npz"),
    ],
)
def test_the_command_names_a_bad_use(line, status, message, command):
    Summing().save("own.npz")
    assert message in command(line, status)


def test_a_file_of_a_policy_that_needs_its_task_takes_env(command):
    Summing().save("own.npz")
    command("own.npz --env=Pendulum-v1 --out=own.onnx")
    assert onnxruntime.InferenceSession("own.onnx").get_inputs()[0].shape == ["batch", 3]
