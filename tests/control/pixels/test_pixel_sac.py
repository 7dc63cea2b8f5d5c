import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import jaxrl
from jaxrl import envs
from jaxrl.control.actor_critic.sac import soft_actor_loss
from jaxrl.control.pixels import pixel_sac
from jaxrl.core import trees
from jaxrl.nn import convolutions
from jaxrl.rl.experience import Minibatch
from tests.control.batches import shaken
from tests.helpers import assert_trees_close, assert_trees_equal
from tests.toys import UNIT_BOX, Aim, Spot

KEY, LAYER = jax.random.key(0), jaxrl.MLP(hidden_sizes=(8,), activation="silu")
TINY = {
    "encoder": jaxrl.ConvNet(channels=(4,), kernel_sizes=(2,), strides=(2,), center_init=False),
    "latent_size": 3,
    "actor": LAYER,
    "critic": LAYER,
}
DISTANCE = jaxrl.PAMD(hidden_sizes=(4,))
DBC = jaxrl.DBC(model=LAYER, distance=DISTANCE)
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 16, 2, 4, 4, 1), np.uint8)


def agent(representation=None, **options):
    return jaxrl.PixelSAC(**TINY, representation=representation, **options)


def learner_of(sac):
    """With weights drawn by NumPy, which spares compiling the initialisers."""
    shapes = jax.eval_shape(lambda: sac.init_learner(KEY, FRAMES[0, 0], UNIT_BOX))
    blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    parts = (
        "actor",
        "encoder",
        "target_encoder_params",
        "copied_encoder_params",
        "representation_params",
    )
    critics = blank.critics
    online, target = shaken((critics.online, critics.target_params), 9)
    drawn = {name: shaken(getattr(blank, name), seed) for seed, name in enumerate(parts)}
    return blank.replace(**drawn, critics=critics.replace(online=online, target_params=target))


def batch_for(learner):
    (now, _), (after, _) = map(learner.inputs, FRAMES)
    action, reward = np.random.default_rng(1).uniform(-1, 1, (2, 16)).astype(np.float32)
    return Minibatch(
        actor_inputs=now,
        critic_inputs=now,
        next_actor_inputs=after,
        next_critic_inputs=after,
        action=action[:, None],
        reward=reward,
        discount=np.full(16, 0.9, np.float32),
    )


update = jax.jit(jaxrl.PixelSAC.update)


def differs(a, b):
    return any((x != y).any() for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


@pytest.mark.slow(optimized=False)
def test_with_weights_of_zero_a_plug_in_leaves_the_hosts_update():
    host, idle = agent(), agent(DBC.replace(metric_weight=0, model_weight=0))
    batch = batch_for(learner_of(host))
    plain, zero, full = (
        update(sac, KEY, learner_of(sac), batch, 1)[0] for sac in (host, idle, agent(DBC))
    )
    for part in ("encoder", "actor", "critics", "target_encoder_params", "temperature"):
        assert_trees_close(getattr(zero, part), getattr(plain, part), atol=1e-6)
    assert differs(full.encoder, plain.encoder)
    assert differs(full.representation_params["distance"], zero.representation_params["distance"])


def test_the_critics_train_the_encoder_and_the_actor_and_targets_wait_their_turn():
    sac = agent(polyak_rate=0.25, encoder_polyak_rate=0.5)
    before = learner_of(sac)
    even, odd = (update(sac, KEY, before, batch_for(before), count)[0] for count in (0, 1))
    # Adam's first step moves every weight that has a gradient by the rate.
    moved = even.encoder.params["trunk"][0]["kernel"] - before.encoder.params["trunk"][0]["kernel"]
    np.testing.assert_allclose(abs(moved), 1e-3, rtol=0.01)
    waiting = ("actor", "temperature", "target_encoder_params")
    assert_trees_equal(*([getattr(one, name) for name in waiting] for one in (even, before)))
    assert differs(odd.actor, before.actor) and differs(odd.temperature, before.temperature)
    assert_trees_equal(odd.encoder, even.encoder)  # The actor's loss does not reach it.
    for rate, new, old, online in (
        (0.5, odd.target_encoder_params, before.target_encoder_params, odd.encoder.params),
        (0.25, odd.critics.target_params, before.critics.target_params, odd.critics.online.params),
    ):
        expected = jax.tree.map(lambda a, b, rate=rate: a + rate * (b - a), old, online)
        assert_trees_close(new, expected, atol=1e-6)


def test_the_losses_are_sacs_on_the_right_encoders():
    sac = agent(learning_rate=0)
    learner = learner_of(sac)
    batch = batch_for(learner)
    report = update(sac, KEY, learner, batch, 1)[1].values

    @jax.jit
    def by_hand(learner):
        critic_key, _, actor_key = jax.random.split(KEY, 3)
        now, after, critics = batch.critic_inputs, batch.next_critic_inputs, learner.critics
        policy = jax.vmap(learner.actor.distribution)(learner.encoder.features(after))
        actions, log_probs = policy.sample_squashed(jax.random.split(critic_key)[0])
        values = critics.target.batch_outputs(learner.target_encoder(after), actions)[..., 0]
        target = batch.reward + 0.9 * (values.min(axis=0) - learner.temperature.value * log_probs)
        errors = critics.online.batch_outputs(learner.encoder(now), batch.action)[..., 0] - target
        seen = batch.replace(
            actor_inputs=learner.encoder.features(now), critic_inputs=learner.encoder(now)
        )
        return 2 * jnp.square(errors).mean(), soft_actor_loss(
            actor_key, learner, seen, learner.actor
        )[0]

    np.testing.assert_allclose(
        [report["loss/critic"], report["loss/actor"]], by_hand(learner), 1e-5
    )


def test_mico_joins_the_critics_step_and_copies_the_encoder_on_time():
    sac = agent(jaxrl.MICo(target_period=3, metric_weight=1))
    before = learner_of(sac)
    early, due = (update(sac, KEY, before, batch_for(before), count)[0] for count in (1, 2))
    assert_trees_equal(early.copied_encoder_params, before.copied_encoder_params)
    assert_trees_equal(due.copied_encoder_params, due.encoder.params)
    # At this weight the critics' share is 0, and the one step moves the encoder alone.
    assert_trees_equal(due.critics.online, before.critics.online)
    assert differs(due.encoder, before.encoder) and due.representation_optimizer_state == ()


@pytest.mark.parametrize("plug_in", [jaxrl.SimSR(model=LAYER), jaxrl.MICo()])
def test_a_plug_in_gets_the_latents_of_its_own_slow_encoder(plug_in, monkeypatch):
    monkeypatch.setattr(type(plug_in), "loss", lambda self, key, params, batch, gamma: (batch, {}))
    sac = agent(plug_in)
    learner = learner_of(sac)
    batch, is_mico = batch_for(learner), plug_in.name == "mico"
    slow = learner.copied_encoder_params if is_mico else learner.target_encoder_params
    seen = jax.jit(lambda: pixel_sac.representation_loss(sac, KEY, learner, learner, 0, batch)[0])()
    policy = sac.policy(pixel_sac.OffPolicyState(learner=learner, replay=(), slots=()))
    encode = jax.jit(lambda policy: policy.encode(FRAMES))
    lagging = encode(policy.replace(encoder=policy.encoder.replace(params=slow)))
    assert_trees_close(
        [seen.next, seen.slow_now, seen.slow_next], [encode(policy)[1], *lagging], 1e-5
    )
    assert np.allclose(np.linalg.norm(seen.next, axis=1), 1) != is_mico


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (2, 2), (2, 3)])
def test_a_layer_is_scipys_correlation(size, stride):
    network = jaxrl.ConvNet(channels=(3,), kernel_sizes=(size,), strides=(stride,))
    rng = np.random.default_rng(0)
    frames, kernel = rng.normal(size=(2, 9, 8, 2)), rng.normal(size=(size, size, 4, 3))
    image = np.concatenate(frames, axis=-1)
    maps = [
        scipy.signal.correlate(image, kernel[..., x], "valid")[::stride, ::stride] for x in range(3)
    ]
    found = jax.jit(network.apply)([{"kernel": kernel, "bias": np.full(3, 0.1)}], frames)
    np.testing.assert_allclose(found, np.maximum(np.dstack(maps) + 0.1, 0).ravel(), atol=1e-5)


def test_the_papers_encoder_has_its_shape_and_starts_with_orthogonal_centres():
    frames = jax.ShapeDtypeStruct((3, 84, 84, 3), jnp.uint8)
    encoder = jax.eval_shape(jaxrl.PixelSAC()._init_encoder, KEY, frames)
    assert encoder.params["projection"]["kernel"].shape == (35 * 35 * 32, 50)
    layer = jaxrl.ConvNet(channels=(32,), kernel_sizes=(3,), strides=(2,))
    kernel = np.array(jax.jit(layer.init)(KEY, np.zeros((3, 5, 5, 3)))[0]["kernel"])
    np.testing.assert_allclose(kernel[1, 1] @ kernel[1, 1].T, 2 * np.eye(9), atol=1e-5)
    assert np.count_nonzero(kernel) == 9 * 32


def test_a_stored_policy_refuses_another_camera_but_not_another_background(tmp_path):
    def film(**options):
        pixels = envs.Pixels(size=4, frame_stack=2, grayscale=True, **options)
        return envs.make("CartpoleSwingup", physics="c", pixels=pixels)

    sac = agent(replay_size=10)
    policy = sac.policy(jax.eval_shape(lambda: sac.init(KEY, film(action_repeat=8))))
    jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), policy).save(tmp_path / "policy.npz")
    loaded = jaxrl.load_policy(tmp_path / "policy.npz")
    loaded._check_task(film(action_repeat=8, background_discs=2))
    with pytest.raises(jaxrl.ConfigError, match=r"Pixels\(action_repeat=8\), and .* has .*=4"):
        jaxrl.evaluate(loaded, film())
    loaded.for_any_camera()._check_task(film())


def test_bad_options_and_tasks_are_refused_by_name():
    refuses = functools.partial(pytest.raises, jaxrl.ConfigError)
    with refuses(match=r"dbc_pamd needs frames.*pixels=jaxrl.envs.Pixels\(\)"):
        agent(DBC).check(Aim())
    with refuses(match="Layer 2 has a kernel of 3, but only 1 x 1 pixels"):
        jaxrl.PixelSAC().check(Spot())
    with refuses(match=r"frame_stack is 3, but its observations have the shape \(2, 4, 4, 1\)"):
        agent().check(type("Wrong", (Spot,), {"frame_stack": 3})())
    with refuses(match="must be oldest first"):
        agent().check(type("Newest", (Spot,), {"show": lambda *x: Spot.show(*x)[::-1]})())
    with refuses(match="GoRL cannot wrap pixel_sac"):
        jaxrl.GoRL(learner=agent())
    with refuses(match="critic_regularizer is for SAC on states"):
        agent(critic_regularizer=jaxrl.PAVE())
    with refuses(match="one entry for each layer"):
        jaxrl.ConvNet(channels=(8,))
    with refuses(match="from 0 to 255, not float32"):
        learner_of(agent()).inputs(FRAMES[0] / 255)
    with refuses(match="A ConvNet takes one array"):
        convolutions.as_channels({"state": np.zeros(3)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "plug_in", [DBC, jaxrl.SimSR(model=LAYER, distance=DISTANCE), jaxrl.MICo()]
)
def test_it_learns_a_task_that_needs_two_frames(plug_in):
    wide = jaxrl.MLP(hidden_sizes=(32, 32), activation="relu")
    sac = agent(plug_in, num_envs=8, num_updates=4, batch_size=64, gamma=0.5, replay_size=1000)
    sac = sac.replace(actor=wide, critic=wide, latent_size=8, eval_episodes=64, learning_rate=3e-3)
    _, returns = jaxrl.train(sac, Spot(), steps=6000).curve()
    # The best that one frame allows is -1.5.
    assert returns[0] < -1.5 and returns[-1] > -0.6


@pytest.mark.slow
def test_other_algorithms_take_frames_through_a_convolutional_network():
    env = envs.make("CartpoleBalance", physics="c", pixels=envs.Pixels(size=8, action_repeat=100))
    ppo = jaxrl.PPO(actor=TINY["encoder"], critic=TINY["encoder"], num_envs=4, batch_size=16)
    policies = [jaxrl.train(ppo, env, iterations=count).policy() for count in (1, 2)]
    assert differs(*(x.params["body"] for x in policies)) and trees.all_finite(policies)
