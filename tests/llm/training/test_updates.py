"""From a model and rows to new weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.training import descent, updates
from jaxrl.llm.training.losses import LikelihoodLoss
from jaxrl.llm.training.micro_batches import token_scores
from jaxrl.llm.training.rows import Prompts
from tests.helpers import assert_trees_close, assert_trees_equal
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, rows_of, tiny

TASK = llm.TextTask(LETTERS)
gradient, scores = jax.jit(updates.gradient), jax.jit(token_scores)


def rollout(model, sampling, group_size=2):
    """Token 0 is both the end and the padding."""
    tokens, mask = llm.pad_left(rows_of(2, 5, 3, 4))
    options = {"max_new_tokens": 6, "end_tokens": (0, 1, 2), "group_size": group_size}
    completions = llm.sample(KEY, model, tokens, mask, sampling=sampling, **options)
    rows = llm.Rows.create(Prompts(ids=jnp.arange(4), tokens=tokens, mask=mask), completions)
    assert len(set(rows.mask.sum(1).tolist())) > 1
    return rows.replace(advantages=jnp.cos(jnp.arange(len(rows.tokens))))


ADAMW = llm.SFT(learning_rate=0.01, weight_decay=0.5, max_grad_norm=0.1).make_optimizer()


def update_options(**changes):
    options = {"loss": llm.ClippedLoss(), "length_limit": 6, "rows_at_once": 8}
    return updates.UpdateOptions(sampling=llm.Sampling(), optimizer=ADAMW, **options | changes)


def fresh(params):
    return updates.Trainable.create(jax.tree.map(jnp.copy, params), ADAMW)


@pytest.mark.parametrize("mixer", ["attention", pytest.param("pgdn", marks=pytest.mark.slow)])
def test_the_trainer_and_the_sampler_score_the_same_tempered_distribution(mixer):
    model = tiny(mixer=mixer)
    for temperature in (0.6, 1, 1.5):
        rows = rollout(model, sampling := llm.Sampling(temperature=temperature, top_p=0.9))
        log_probs, entropies = scores(model, rows, sampling)
        np.testing.assert_allclose(np.exp(log_probs - rows.log_probs), 1, atol=1e-4)
        np.testing.assert_allclose(entropies, rows.entropies, atol=1e-4)


@pytest.mark.parametrize("group_size", [1, 2])
def test_sharing_a_prompt_gives_the_gradient_of_whole_unpadded_sequences(group_size):
    model = tiny()
    rows = rollout(model, llm.Sampling(), group_size)
    prompts = [x for x in rows_of(2, 5, 3, 4) for _ in range(group_size)]
    replies = [x[mask].tolist() for x, mask in zip(rows.tokens, rows.mask, strict=True)]
    tokens, weights = np.zeros((len(replies), 11), int), np.zeros((len(replies), 11))
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        tokens[index, : len(prompt + reply)] = prompt + reply
        weights[index, len(prompt) : len(prompt + reply)] = 1 / sum(map(len, replies))

    def plain(params):
        logits = model.replace(params=params)(tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return (losses * weights[:, 1:]).sum()

    ours = gradient(model.params, model, rows, update_options(loss=LikelihoodLoss()))[0]
    assert_trees_close(ours, jax.jit(jax.grad(plain))(model.params), atol=1e-5)


@pytest.mark.parametrize(
    "averaging",
    ["token", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sequence", "constant"))],
)
def test_micro_batches_of_unequal_lengths_give_the_same_gradient(averaging):
    model, loss = tiny(), llm.ClippedLoss(averaging=averaging)
    rows = rollout(model, llm.Sampling())
    whole, *others = (
        gradient(model.params, model, rows, update_options(loss=loss, rows_at_once=size))[0]
        for size in (8, 2, 1)
    )
    assert optax.tree.norm(whole) > 0.1
    for other in others:
        assert_trees_close(other, whole, atol=1e-5)


@pytest.mark.slow(optimized=False)
def test_epochs_are_steps_of_optaxs_clipped_adamw_against_the_same_old_policy():
    model = tiny()
    rows, params = rollout(model, llm.Sampling()), model.params
    matrices = jax.tree.map(lambda x: x.ndim == 2, params)
    adamw = optax.adamw(0.01, weight_decay=0.5, mask=matrices)
    reference = optax.chain(optax.clip_by_global_norm(0.1), adamw)
    state, update = reference.init(params), jax.jit(reference.update)
    for _ in range(3):
        steps, state = update(gradient(params, model, rows, update_options())[0], state, params)
        params = optax.apply_updates(params, steps)
    weights, metrics = updates.learn(
        KEY, fresh(model.params), model, rows, update_options(num_epochs=3)
    )
    assert_trees_close(weights.params, params, atol=1e-4)
    assert metrics["sampler_gap"].total < 1e-4 and metrics["clip_fraction"].total > 0

    for useless in (
        rows.replace(mask=rows.mask & False),
        rows.replace(advantages=rows.rewards / 0),
    ):
        before = jax.tree.map(np.array, weights)
        weights, *_ = updates.learn(KEY, weights, model, useless, update_options(num_epochs=3))
        assert_trees_equal(weights, before)


@pytest.mark.parametrize("has_adapters", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_adam_block_by_block_is_adam_on_all_weights(has_adapters):
    params = updates.trained(tiny().with_lora(KEY, 2) if has_adapters else tiny())
    gradients = jax.tree.map(lambda x: np.cos(1e3 * np.asarray(x)), params)
    spoilt = jax.tree.map(np.copy, gradients)
    jax.tree.leaves(spoilt)[-1].flat[0] = np.inf
    ours, expected = fresh(params), fresh(params)
    for step in [(gradients, True), (spoilt, True), (gradients, False), (params, True)]:
        ours, logged = descent.descend(ours, *step, ADAMW)
        expected, metrics = descent.descend_at_once(expected, *step, ADAMW)
        assert_trees_close((ours, logged), (expected, metrics), atol=1e-4)
    assert ours.moments.count == 2


def test_minibatches_keep_each_row_with_its_prompt():
    rows = rollout(tiny(), llm.Sampling())
    dealt = rows.take(jnp.array([2, 0, 3, 1])).split(2)
    assert dealt.prompts.ids.tolist() == [[2, 0], [3, 1]]
    assert dealt.group.tolist() == [[2, 2, 0, 0], [3, 3, 1, 1]]
    np.testing.assert_array_equal(dealt.tokens[1, :2], rows.tokens[6:])


def first_steps(count=1, **options):
    """The change of the weights in each, and the last state."""
    sft = llm.SFT(architecture=SMALL_MODEL, batch_size=len(TASK.train), **options)
    state, changes = sft.init(KEY, TASK), []
    for iteration in range(count):
        before = jax.tree.map(np.array, state.weights.params)
        state = sft.step(KEY, TASK, state, np.int32(iteration))[0]
        changes.append(jax.tree.map(np.subtract, state.weights.params, before))
    return changes, state


@pytest.mark.usefixtures("unoptimized_programs")
def test_a_trainer_steps_by_the_users_optimiser_at_the_ramped_and_decayed_rate():
    size = len(TASK.train)
    rates = {"learning_rate": 0.5, "ramp_steps": 2 * size, "decay_steps": 4 * size}
    changes, _ = first_steps(2, optimizer=optax.sgd, max_grad_norm=0.1, **rates)
    np.testing.assert_allclose([*map(optax.tree.norm, changes)], [0.025, 0.0375], 1e-4)
    with pytest.raises(jaxrl.ConfigError, match=r"ramp_steps=5\.0 would have no effect"):
        llm.SFT(learning_rate_schedule=optax.constant_schedule(0.1), ramp_steps=5)


@pytest.mark.slow(optimized=False)
def test_a_named_optimiser_and_one_that_keeps_the_weights_in_its_state():
    (change,), state = first_steps(optimizer="adafactor", learning_rate=0.1)
    # Its first step is the gradient's sign, times the rate and the root mean square of a weight.
    np.testing.assert_allclose(abs(change["final_norm"]), 0.1, 1e-3)
    assert optax.tree.get(state.weights.moments, "v_row")
    (change,), _ = first_steps(optimizer=optax.contrib.schedule_free_sgd(0.5), max_grad_norm=0.1)
    assert optax.tree.norm(change) == pytest.approx(0.05, rel=1e-3)


def test_the_state_of_an_optax_chain_is_sharded_as_the_weights_are():
    sft = llm.SFT(architecture=SMALL_MODEL, optimizer="adamw", mesh=(1, 1))
    weights = sft.shardings(jax.eval_shape(lambda: sft.init(KEY, TASK))).weights
    assert weights.params["layers"][0]["q"].spec == jax.P("model", "data")
    assert optax.tree.get(weights.moments, "mu") == weights.params
    muon = sft.replace(optimizer="muon")
    moments = muon.shardings(jax.eval_shape(lambda: muon.init(KEY, TASK))).weights.moments
    of_matrices = optax.tree.get(moments.inner_states["muon"], "mu")
    assert of_matrices["layers"][0]["q"].spec == jax.P("model", "data")
