import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core import trees
from jaxrl.rl.experience import Experience
from jaxrl.rl.frame_replay import FrameReplay

SLOTS, UNROLL = 3, 2


def random_steps(rng, stack, end_chance):
    """Rows of [slot], in which every frame is a number that no other frame has."""
    serials = iter(range(1, 2**30))
    shown = [[next(serials)] * stack for _ in range(SLOTS)]
    while True:
        after = [[*old[1:], next(serials)] for old in shown]
        valid = rng.random(SLOTS) > 0.1
        ended = ~valid | (rng.random(SLOTS) < end_chance)
        rows = Experience(
            observation=np.int32(shown) * valid[:, None],
            next_observation=np.int32(after) * valid[:, None],
            action=np.float32(after)[:, -1],
            reward=rng.normal(size=SLOTS).astype(np.float32),
            terminated=ended,
        )
        yield rows, valid, ended
        shown = [
            [next(serials)] * stack if end else new for end, new in zip(ended, after, strict=True)
        ]


def as_set(rows):
    columns = [np.asarray(x, float).reshape(len(x), -1) for x in jax.tree.leaves(rows)]
    return [tuple(row) for row in np.hstack(columns).tolist()]


@pytest.mark.parametrize("stack", [1, 3])
def test_it_samples_exactly_the_newest_steps_uniformly_however_episodes_end(stack):
    add, sample = (
        jax.jit(FrameReplay.add),
        jax.jit(functools.partial(FrameReplay.sample, count=4000)),
    )
    for seed, end_chance in enumerate([0.0, 0.3, 1.0]):
        steps = random_steps(np.random.default_rng(seed), stack, end_chance)
        replay, history = None, []
        for turn in range(30):
            rollout = jax.tree.map(lambda *x: np.stack(x), *(next(steps) for _ in range(UNROLL)))
            rows, valid, _ = trees.merge_leading_axes(rollout)
            replay = replay or FrameReplay.create(
                jax.tree.map(lambda x: x[0], rows), 20, SLOTS, stack
            )
            replay = add(replay, *rollout)
            history += [row for row, kept in zip(as_set(rows), valid, strict=True) if kept]
            size, drawn = int(replay.size), as_set(sample(replay, jax.random.key(turn)))
            assert set(drawn) == set(history[-size:])
            shares = np.unique(drawn, axis=0, return_counts=True)[1] * size / 4000
            assert shares.min() > 0.7 and shares.max() < 1.3
        # Each step takes one of the 20 frames, and each start another.
        assert {0.0: 15 <= size <= 20, 0.3: 10 <= size <= 20, 1.0: size == 10}[end_chance]


def test_a_hundred_thousand_steps_at_the_papers_size_fit_in_2_3_gb():
    env = envs.make("CartpoleSwingup", pixels=envs.Pixels())
    # With the first frames of 400 episodes.
    algorithm = jaxrl.PixelSAC(replay_size=100_400, num_envs=16)
    frames = jnp.zeros((3, 84, 84, 3), jnp.uint8)
    example = Experience(
        observation=frames,
        next_observation=frames,
        action=jnp.zeros(1),
        reward=0.0,
        terminated=False,
    )
    replay = jax.eval_shape(functools.partial(algorithm.init_replay, env), example)
    assert 100_400 * 84 * 84 * 3 < trees.size_in_bytes(replay) < 2.14e9
