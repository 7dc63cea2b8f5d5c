import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.methods import tms
from jaxrl.llm.training import decoding
from tests.helpers import assert_trees_equal
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, shaken


def never(reply, example):
    raise SystemExit("TMS called the reward.")


TASK = llm.TextTask(LETTERS, reward=never)
OPTIONS = {"architecture": SMALL_MODEL, "batch_size": 4, "learning_rate": 0.01}
TMS = llm.TMS(**OPTIONS, teacher_steps=20, num_checkpoints=2, harvest_length=3)


def states(algorithm, count):
    state, found = algorithm.init(KEY, TASK), []
    for iteration in range(count):
        found.append(jax.tree.map(np.array, state))
        state = algorithm.step(jax.random.key(iteration), TASK, state, np.int32(iteration))[0]
    return [*found, state]


@pytest.mark.slow(optimized=False)
def test_with_only_labels_both_stages_are_sft():
    found, sft = states(TMS.replace(label_weight=1), 10), llm.SFT(**OPTIONS)
    assert_trees_equal(found[10].weights, found[5].weights)
    state = sft.init(KEY, TASK)
    for count in range(5):
        dataset, key = sft.dataset(TASK), jax.random.fold_in(KEY, count)
        schedule, prompts = sft.prompts.draw(key, state.schedule, dataset, 4)
        state = sft.context(TASK).learn(KEY, state, dataset.targets(prompts.ids), count)[0]
        state = state.replace(schedule=schedule)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        state.weights.params,
        found[5].weights.params,
    )


@pytest.mark.parametrize(
    ("authors", "written"),
    [("trajectory", [0, 0, 0, 1, 1, 2]), ("start", [2] * 6), ("end", [0, 0, 0, 0, 0, 2])],
)
def test_each_checkpoint_writes_at_its_time_and_a_cut_reply_gets_no_end(authors, written):
    found = states(TMS.replace(authors=authors), 6)
    assert [(x.harvest[..., 0] >= 0).all(0).sum() for x in found[1:]] == written
    harvest = np.asarray(found[-1].harvest)
    assert (harvest[:, 0] != harvest[:, 1]).any()
    assert ((harvest >= 0) & (harvest != 256)).all(2).mean() > 0.8


def test_the_student_starts_again_from_the_first_weights():
    found = states(TMS, 5)
    after = TMS.replace(learning_rate=0).step(KEY, TASK, found[5], np.int32(5))[0]
    assert_trees_equal(after.weights.params, found[0].weights.params)
    assert after.weights.moments.count == 1


def test_the_checkpoints_write_with_their_own_weights(monkeypatch):
    authors = []

    def noting(key, model, *others, **options):
        authors.append(jax.tree.map(np.array, model.params))
        return llm.sample(key, model, *others, **options)

    monkeypatch.setattr(decoding, "sample", noting)
    found = states(TMS, 6)
    assert_trees_equal(authors, [found[3].weights.params, found[5].weights.params])


def test_only_the_student_learns_from_the_harvest():
    only_replies, dataset = TMS.replace(label_weight=0), TMS.dataset(TASK)

    def logits_after(first, harvested):
        state = only_replies.init(KEY, TASK)
        state = state.replace(harvest=state.harvest.at[..., 0].set(harvested))
        for iteration in range(first, first + 3):
            state = only_replies.step(KEY, TASK, state, np.int32(iteration))[0]
        prompts = dataset.prompts(np.arange(dataset.train_size))
        return only_replies.current_model(state)(prompts.tokens, prompts.mask)[:, -1].mean(0)

    np.testing.assert_array_equal(logits_after(0, 7), logits_after(0, 9))
    difference = logits_after(6, 7) - logits_after(6, 9)
    assert (difference.argmax(), difference.argmin()) == (7, 9)


def drawn_shares(label, harvest, label_weight):
    """Of targets of two tokens. A table that maximises their likelihood equals this."""
    count = 40_000
    drawn = tms.mixed_targets(
        KEY, np.tile(label, (count, 1)), np.tile(harvest, (count, 1, 1)), label_weight
    )
    return np.histogram2d(*np.array(drawn).T, bins=np.arange(4))[0] / count


def test_the_target_is_a_mixture_of_whole_replies():
    shares = drawn_shares([0, 0], [[1, 0], [1, 0], [0, 0], [2, 0]], 0.25)[:, 0]
    np.testing.assert_allclose(shares, [0.4375, 0.375, 0.1875], atol=0.01)
    joint = drawn_shares([2, 2], [[0, 0], [1, 1]], 0)
    assert joint[0, 1] == joint[1, 0] == joint[2, 2] == 0 and joint[0, 0] == pytest.approx(
        0.5, abs=0.01
    )


def learnt_chances(label, replies, label_weight, probes):
    """What a student with this harvest ends by giving to each probe, as a whole reply."""
    task = llm.TextTask([{"prompt": x, "completion": label} for x in "abcd"])
    one = TMS.replace(
        batch_size=128,
        teacher_steps=128_000,
        decay_steps=128 * 400,
        num_checkpoints=len(replies),
        label_weight=label_weight,
    )
    dataset, state = one.dataset(task), one.init(KEY, task)

    def ended(text):
        return [*dataset.tokenizer.encode(text), 256]

    harvest = state.harvest.at[..., : len(label) + 1].set(np.array([*map(ended, replies)]))

    def step(state, iteration):
        return one.step(jax.random.fold_in(KEY, iteration), task, state, iteration)[0], None

    state = jax.lax.scan(step, state.replace(harvest=harvest), jnp.arange(1_001, 1_400))[0]
    prompt = dataset.tokenizer.encode(dataset.examples[0].prompt)
    rows = np.array([[*prompt, *ended(probe)] for probe in probes])
    logits = one.current_model(state)(rows)[:, len(prompt) - 1 : -1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, len(prompt) :])
    return np.exp(-losses.sum(1))


@pytest.mark.slow
def test_the_student_converges_to_the_mixture():
    found = learnt_chances("A", "BBAC", 0.25, "ABC")
    np.testing.assert_allclose(found, [0.4375, 0.375, 0.1875], atol=0.02)


@pytest.mark.slow
def test_the_student_never_joins_halves_of_two_replies():
    found = learnt_chances("22", ["00", "11"], 0, ["00", "11", "01", "10", "22"])
    np.testing.assert_allclose(found, [0.5, 0.5, 0, 0, 0], atol=0.02)


@pytest.mark.slow(optimized=False)
def test_the_mean_gradient_is_the_mixtures_for_replies_of_unequal_length(monkeypatch):
    one = TMS.replace(batch_size=1, teacher_steps=2, max_grad_norm=1e9)
    state = one.init(KEY, TASK)
    state = state.replace(weights=state.weights.replace(params=shaken(state.weights.params)))
    dataset, model = one.dataset(TASK), one.current_model(state)
    prompt = dataset.tokenizer.encode(dataset.examples[state.schedule.order[0]].prompt)
    outcomes = {(40, 256): 0.25, (256,): 0.375, (7, 8, 9): 0.375}

    def exact(params):
        total = 0
        for reply, chance in outcomes.items():
            logits = model.replace(params=params)(np.array([[*prompt, *reply]]))[
                0, len(prompt) - 1 : -1
            ]
            total += (
                chance
                * optax.softmax_cross_entropy_with_integer_labels(logits, jnp.array(reply)).sum()
            )
        return total / 2  # The mean length of a label.

    mean = 0
    for reply, chance in outcomes.items():
        padded = jnp.array([[*reply, -1, -1][:3]])
        monkeypatch.setattr(tms, "mixed_targets", lambda *_, padded=padded: padded)
        after = one.step(KEY, TASK, jax.tree.map(jnp.copy, state), np.int32(3))[0]
        mean += chance * after.weights.moments.mu["embedding"] / 0.1
    np.testing.assert_allclose(mean, jax.grad(exact)(model.params)["embedding"], atol=1e-5)


@pytest.mark.slow(optimized=False)
def test_a_uniform_model_has_a_divergence_of_n_ln_v_and_the_drift_is_from_the_lowest():
    rows = [row | {"retention": index < 4} for index, row in enumerate(LETTERS)]
    task = llm.TextTask(rows)
    state = TMS.init(KEY, task)
    flat = state.weights.replace(params=jax.tree.map(jnp.zeros_like, state.weights.params))
    harvest = state.harvest.at[:, 0, :2].set(
        TMS.dataset(task).target_tokens(np.arange(len(state.harvest)))
    )
    state = state.replace(weights=flat, lowest_divergence=jnp.float32(10), harvest=harvest)
    found = to_numbers(as_tallies(TMS.evaluate(KEY, task, state)))
    assert found["eval/label_divergence"] == pytest.approx(2 * np.log(257))
    assert found["eval/drift"] == pytest.approx(2 * np.log(257) - 10, abs=1e-5)
    assert found["eval/copied_labels_1"] == 1 and "eval/copied_labels_2" not in found
    assert found["eval/retained_reward"] == 0 != found["eval/retention_kl"]
    assert not {x.answer for x in TMS.dataset(task).examples} & set("ABCD")


def test_the_checkpoints_are_at_the_ceilings_and_need_as_many_steps():
    for steps, count in itertools.product((10, 17), (3, 10)):
        times = llm.TMS(batch_size=1, teacher_steps=steps, num_checkpoints=count)._checkpoints
        assert times.tolist() == np.ceil(np.arange(1, count + 1) * steps / count).tolist()
    with pytest.raises(jaxrl.ConfigError, match="too few for num_checkpoints"):
        llm.TMS(teacher_steps=64)
