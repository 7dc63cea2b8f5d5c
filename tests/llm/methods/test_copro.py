import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import envs, llm
from jaxrl.envs.text.preferences import Knapsack
from jaxrl.llm.methods.copro.fronts import exclusive_shares, hypervolume, is_undominated
from jaxrl.llm.methods.copro.projection import Features, compare, project
from jaxrl.llm.training.updates import Totals
from tests.llm.helpers import KEY, bare_context, bare_rows, rows_saying

solve = jax.jit(project)
weigh = jax.jit(llm.ProjectedWeights().__call__)


def features(progress=(0, 0, 0, 0), ambiguity=(0, 0, 0, 0)):
    arrays = {"progress": np.float32(progress), "ambiguity": np.float32(ambiguity)}
    return Features(**arrays, is_anchor=np.arange(4) == 0, is_live=np.ones(4, bool))


def groups(objectives, violations):
    """From [groups, replies, ...]."""
    count, size, _ = objectives.shape
    rewards = np.float32(np.concatenate([objectives, -violations], -1)).reshape(count * size, -1)
    notes = {"violations": np.float32(violations).reshape(count * size, -1)}
    rows = bare_rows([1] * count * size, rewards=rewards, notes=notes)
    return rows.replace(prompts=jax.tree.map(lambda x: x[:count], rows.prompts))


@pytest.mark.parametrize(
    ("ambiguity", "floor", "weights", "multipliers"),
    [
        ((0, 0, 0, 0), 0.7, (0.7, 0.1, 0.1, 0.1), (0.97296, 0)),
        ((0, 1, 1, 0), 0.5, (0.5, 0.1, 0.1, 0.3), (0.25541, 0.54931)),
    ],
)
def test_the_solver_meets_its_constraints_with_the_least_tilt(
    ambiguity, floor, weights, multipliers
):
    found = solve(features(ambiguity=ambiguity), 0.5, floor, 0.2)
    np.testing.assert_allclose(np.hstack(found), [*weights, *multipliers], atol=2e-5)


def test_where_no_constraint_binds_the_weights_are_a_softmax():
    progress = np.array([1, 0, -1, 0.5])
    weights, multipliers = solve(features(progress, (0, 1, 0, 0)), 0.5, 0.5, 0.2)
    assert not multipliers.any()
    np.testing.assert_allclose(weights, np.exp(2 * progress) / np.exp(2 * progress).sum(), 1e-5)


def test_the_features_of_a_group():
    objectives = np.float32([[10, 0], [5, 10], [5, 9.9], [0, 0], [9, 9], [9, 9], [1e9, np.nan]])
    violations = np.float32([[0], [0], [0], [0], [1], [4], [0]])
    found = jax.jit(compare)(objectives, violations, np.arange(7) < 6, 0.02)
    assert found.is_anchor.tolist() == [1, 1, 0, 0, 0, 0, 0]
    shares = np.array([0.5 * 0.1, 0.6 * 1, 0, 0, 0, 0]) / 0.65
    np.testing.assert_allclose(
        found.progress[:6], np.array([3, 3, 3, -1, -3, -5]) / 5 + shares, 1e-5
    )
    np.testing.assert_allclose(found.ambiguity[:6], [0, 0.2, 0.2, 0, 0, 0])


def test_units_change_nothing_and_anchors_hold_their_floor():
    rng = np.random.default_rng(0)
    objectives, violations = rng.integers(0, 7, (40, 8, 2)), rng.integers(-6, 3, (40, 8, 2)).clip(0)
    objectives[0], violations[0], violations[1] = 3, 0, 1 + violations[1]
    weights = np.reshape(weigh(groups(objectives, violations)), (40, 8)) / 8
    rescaled = weigh(groups(objectives * [100, 0.3] + [5, -2], violations * [1e-3, 70]))
    np.testing.assert_allclose(rescaled / 8, weights.ravel(), atol=1e-4)
    np.testing.assert_allclose([*weights.sum(1), *weights[0] * 8], 1, 1e-5)
    for values, broken, shares in zip(objectives[2:], violations[2:], weights[2:], strict=True):
        anchors = is_undominated(values, ~broken.any(1))
        assert shares.min() >= 0 and (shares[anchors].sum() >= 0.5 - 1e-5 or not anchors.any())


def test_one_rare_feasible_reply_gets_the_floor():
    objectives, violations = np.ones((1, 16, 2)), np.arange(16.0).reshape(1, 16, 1)
    part, rows = llm.ProjectedWeights(temperature=5), groups(objectives, violations)
    rows = rows.replace(advantages=jax.jit(part.__call__)(rows))
    assert rows.advantages[0] == pytest.approx(8, 1e-4)
    assert jax.jit(part.describe)(rows)["anchor_weight"].total == pytest.approx(0.5, 1e-4)


def test_objectives_need_no_constraints():
    weights = weigh(groups(np.array([[[0, 0], [1, 1]]]), np.zeros((1, 2, 0))))
    assert weights[1] / weights[0] == pytest.approx(np.exp(3 / 0.5), 1e-4)


def test_the_m_step_ends_between_the_weights_and_the_sampler():
    actions, old = np.array([0, 0, 1, 2]), np.array([0.5, 0.25, 0.25])
    rows = bare_rows(
        [1] * 4, advantages=4 * jnp.array([0.1, 0, 0.7, 0.2]), log_probs=np.log(old[actions, None])
    )
    loss = llm.WeightedLikelihoodLoss(trust_weight=3)

    def value(logits):
        return loss(jax.nn.log_softmax(logits)[actions, None], None, rows, Totals.of(rows.mask, 1))[
            0
        ]

    best = jax.lax.fori_loop(0, 200, lambda _, x: x - 0.5 * jax.grad(value)(x), jnp.zeros(3))
    np.testing.assert_allclose(jax.nn.softmax(best), ([0.1, 0.7, 0.2] + 3 * old) / 4, 1e-5)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_the_hypervolume_counts_the_cells_that_some_point_dominates(axes):
    points = np.random.default_rng(axes).integers(-2, 7, (12, axes))
    cells = np.indices((7,) * axes).reshape(axes, -1).T
    assert hypervolume(points, -1) == (points[:, None] >= cells).all(-1).any(0).sum() > 0
    assert hypervolume(points[:0], 0) == 0


@pytest.mark.parametrize(("axes", "tolerance"), [(2, 1e-6), (3, 0.04)])
def test_a_share_is_the_volume_that_leaving_a_point_out_loses(axes, tolerance):
    front = np.float32([[1, 0.1, 0.5], [0.6, 0.7, 0.2], [0.2, 1, 1]])[:, :axes]
    losses = [
        hypervolume(front, -0.1) - hypervolume(np.delete(front, k, 0), -0.1) for k in range(3)
    ]
    found = exclusive_shares(
        np.vstack([front, front[:1], np.ones((1, axes), np.float32)]), np.arange(5) < 4
    )
    expected = np.array(losses) / sum(losses)
    np.testing.assert_allclose(
        found, [expected[0] / 2, *expected[1:], expected[0] / 2, 0], atol=tolerance
    )


@pytest.mark.parametrize("axes", [3, 4, 5])
def test_a_point_that_is_the_worst_on_an_axis_keeps_its_share(axes):
    last = np.eye(axes, dtype=np.float32)[-1]
    own = np.array([1.1 ** (axes - 1) * 0.1, 0.1 ** (axes - 1) * 1.1]) - 0.1**axes
    found = exclusive_shares(np.stack([1 - last, last]), np.ones(2, bool))
    np.testing.assert_allclose(found, own / own.sum(), 1e-4)


def test_a_vector_of_the_wrong_size_is_masked_and_named(caplog):
    outcomes = {"a": ([1, 2], [-3]), "b": ([4, 5], [6]), "c": ([1], [0]), "d": 1.0}
    task = llm.TextTask([{"prompt": x} for x in "pq"], reward=lambda reply, _: outcomes[reply])
    context = bare_context(llm.GRPO(), task)
    rows = llm.VectorReward().assess(KEY, context, rows_saying(context.dataset, "abcd"))
    np.testing.assert_array_equal(rows.rewards, [[1, 2, 0], [4, 5, -6], *[[np.nan] * 3] * 2])
    assert (
        "num_objectives=2 and num_constraints=1" in caplog.text
        and task.score("b", task.train[0]) == 3
    )


def test_few_choices_fit_the_knapsack_and_its_reward_agrees_with_the_enumeration():
    task = envs.make("Knapsack", train_size=1, held_out_size=1)
    outcomes = [task.reward(f"{x:012b}", {}) for x in range(4096)]
    fitting = sorted(values for values, (excess,) in outcomes if excess <= 0)
    assert fitting == sorted(Knapsack().feasible_values().tolist()) and 80 <= len(fitting) <= 100
    assert task.reward("0" * 11, {})[1][0] > 0
