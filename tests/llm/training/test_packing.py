"""Trees of tokens give what padded rows give."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.methods.agrpo import StepLoss
from jaxrl.llm.methods.dco.trainer import MarginLoss
from jaxrl.llm.training import micro_batches, packing, sizing, updates
from jaxrl.llm.training.losses import LikelihoodLoss, PreferenceLoss, WeightedSum
from jaxrl.llm.training.packing import Room
from jaxrl.llm.training.rows import Prompts
from jaxrl.llm.training.token_trees import Layout, Packing, Size
from jaxrl.llm.training.updates import UpdateOptions
from tests.helpers import assert_trees_close
from tests.llm.helpers import CHECKPOINTS, KEY, LETTERS, SMALL_MODEL, logits_of, tiny


def random_rows(seed, per_prompt):
    """Of two letters, so that many start alike. Some masks have gaps, and some are empty."""
    rng = np.random.default_rng(seed)
    start = rng.integers(0, 2, rng.integers(0, 4)).tolist()
    prompts = [start + rng.integers(0, 2, rng.integers(1, 7)).tolist() for _ in range(6)]
    tokens, mask = llm.pad_left(prompts)
    completions = rng.integers(0, 2, (6 * per_prompt, 7))
    rows = llm.Rows.given(Prompts(ids=np.arange(6), tokens=tokens, mask=mask), completions)
    is_within = np.arange(7) < rng.integers(0, 8, (len(completions), 1))
    return prompts, rows.replace(mask=is_within & (rng.random(completions.shape) < 0.7))


@pytest.mark.parametrize("per_prompt", [1, 3])
def test_each_token_is_scored_once_after_exactly_the_tokens_before_it(per_prompt):
    for seed in range(60):
        prompts, rows = random_rows(seed, per_prompt)
        dealing = Packing(
            size=Size(8 + seed % 20, 3 + seed % 11),
            most=28,
            width=1 + seed % 3,
            most_prompts=1 + seed % 6,
            keeps_prompts=seed % 5 < 2,
        )
        layout, scored = Layout(rows, branches=seed % 4 > 0), np.zeros(rows.mask.shape, int)
        for dealt in layout.deal(dealing):
            trees = layout.trees(dealt, dealing.width)
            assert trees.tokens.shape[0] == dealing.width and trees.tokens.shape[1] <= 28
            assert all(len({row // per_prompt for row in x}) <= 1 + seed % 6 for x in dealt.packs)
            for pack, index in np.argwhere(trees.places < rows.mask.size):
                tree = jax.tree.map(lambda x, pack=pack: x[pack], trees)
                row, column = divmod(tree.places[index], rows.mask.shape[1])
                node, nodes = tree.sources[index], np.arange(len(tree.tokens))
                seen = (nodes <= node) & (node < tree.ends)
                before = prompts[row // per_prompt] + rows.tokens[row, :column].tolist()
                assert tree.tokens[seen].tolist() == before
                assert tree.depths[seen].tolist() == list(range(len(before)))
                assert trees.branches or seen.argmax() == node + 1 - len(before)
                assert tree.targets[index] == rows.tokens[row, column]
                scored[row, column] += 1
        np.testing.assert_array_equal(scored, rows.mask)


def test_a_shared_start_is_read_once_and_a_long_prompt_gets_a_larger_pack():
    tokens, mask = llm.pad_left([[7, 7, 7, 1], [7, 7, 7, 2], [7, 7, 7, 3], [7, 7, 7] + [4] * 32])
    prompts = Prompts(ids=np.arange(4), tokens=tokens, mask=mask)
    layout = Layout(llm.Rows.given(prompts, np.full((4, 2), 5)))
    dealt = layout.deal(Packing(size=Size(3 + 3 * 2, 6), most=64))
    assert [(x.size, sorted(*x.packs)) for x in dealt] == [((36, 24), [3]), ((9, 6), [0, 1, 2])]


def test_a_prompts_rows_stay_together_only_if_they_must_and_can():
    tokens, mask = llm.pad_left([[1, 2, 3]])
    prompts = Prompts(ids=np.arange(1), tokens=tokens, mask=mask)
    layout = Layout(llm.Rows.given(prompts, np.arange(20).reshape(4, 5)))

    def packs(**options):
        dealt = layout.deal(Packing(size=Size(11, 10), **options))
        return [len(*x.packs) for x in dealt], layout.splits_a_prompt(dealt)

    assert packs(most=20) == packs(most=19, keeps_prompts=True) == ([2, 2], True)
    assert packs(most=20, keeps_prompts=True) == ([4], False)


@pytest.fixture
def packed(monkeypatch):
    """A dataset that only decides the size of the packs."""
    monkeypatch.setattr(sizing, "is_packed", lambda architecture: True)
    return llm.GRPO(architecture=SMALL_MODEL).dataset(llm.TextTask(LETTERS))


@pytest.mark.parametrize(
    "mixer", ["attention", pytest.param(("pdn", "attention"), marks=pytest.mark.slow, id="hybrid")]
)
def test_the_log_probabilities_are_those_of_whole_sequences(packed, mixer, monkeypatch):
    monkeypatch.setattr(packing, "micro_batches", None)
    model, (prompts, rows) = tiny(mixer=mixer), random_rows(3, 2)
    tokens, mask = llm.pad_left([prompts[k // 2] + x.tolist() for k, x in enumerate(rows.tokens)])
    log_probs = jax.nn.log_softmax(logits_of(model, tokens, mask) / 0.7)[:, -8:-1]
    expected = np.take_along_axis(log_probs, rows.tokens[..., None], 2)[..., 0] * rows.mask
    found = packing.log_probs(model, packed, rows, Room(32, 1), llm.Sampling(temperature=0.7))
    np.testing.assert_allclose(found, expected, 0, 2e-5)


class BatchSoftmaxLoss(llm.ClippedLoss):
    """Every row's gradient depends on all the others, whatever its base class declares."""

    def __call__(self, log_probs, entropies, rows, totals):
        scores = jnp.where(rows.mask, log_probs / 4 + entropies, 0).mean(1)
        return jax.nn.log_softmax(scores) @ rows.advantages, {}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow(optimized=False))


@pytest.mark.parametrize(
    "loss",
    [
        llm.ClippedLoss(),
        PreferenceLoss(beta=1),
        slow(BatchSoftmaxLoss()),
        slow(llm.ClippedLoss(kl_weight=0.5, averaging="token")),
        slow(llm.PMDLoss(tau=0.5)),
        slow(llm.SequenceClippedLoss(clip_low=0.9, clip_high=9, entropy_weight=0.5)),
        slow(llm.WeightedLikelihoodLoss()),
        slow(LikelihoodLoss(averaging="constant")),
        slow(WeightedSum()),
        slow(StepLoss(kl_weight=0.5)),
        slow(MarginLoss()),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_splitting_a_group_gives_the_gradient_and_the_metrics_of_the_whole(loss, packed):
    model, rows, rng = tiny(), random_rows(5, 2)[1], np.random.default_rng(0)
    rows = rows.replace(mask=rows.mask | (np.arange(7) == 6))
    own = np.asarray(micro_batches.log_probs_of(model, rows, llm.Sampling(), 12))
    sampled, reference = (own + rng.normal(0, 0.2, (2, *own.shape))).astype(np.float32) * rows.mask
    advantages, notes = rng.normal(size=(2, 12)).astype(np.float32)
    rows = jax.device_get(rows).replace(
        log_probs=sampled,
        reference_log_probs=reference,
        advantages=advantages * (np.arange(12) > 3),
        notes={"weight": notes, "target": notes},
    )
    options = UpdateOptions(loss=loss, sampling=llm.Sampling(), length_limit=7, rows_at_once=1)

    def whole(params):
        scores = micro_batches.token_scores(model.replace(params=params), rows, llm.Sampling())
        return loss(*scores, rows, updates.Totals.of(rows.mask, 7))

    (value, metrics), expected = jax.jit(jax.value_and_grad(whole, has_aux=True))(model.params)
    assert optax.tree.norm(expected) > 0.05
    metrics = to_numbers(as_tallies(metrics | {"loss": value}))
    for gradient, logged in (
        jax.jit(updates.gradient)(model.params, model, rows, options),
        packing.gradient(model.params, model, packed, rows, options, Room(16, 1)),
    ):
        assert_trees_close(gradient, expected, atol=2e-5 * max(optax.tree.norm(expected), 1))
        assert {x: to_numbers(logged)[x] for x in metrics} == pytest.approx(metrics, 1e-4, 1e-6)


def test_rows_without_an_advantage_are_not_read(packed, monkeypatch):
    monkeypatch.setattr(packing, "add_gradient", None)
    model, rows = tiny(), jax.device_get(random_rows(5, 2)[1])
    options = UpdateOptions(
        loss=llm.ClippedLoss(), sampling=llm.Sampling(), length_limit=7, rows_at_once=1
    )
    gradient, logged = packing.gradient(model.params, model, packed, rows, options, Room(16, 1))
    assert optax.tree.norm(gradient) == 0 and logged["sampler_gap"].weight == 0
    assert logged["clip_fraction"].weight == rows.mask.sum()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (llm.SFT, {"lora_rank": 2}),
        pytest.param(llm.SFT, {"averaging": "sequence", "remat": True}, marks=pytest.mark.slow),
        pytest.param(llm.DPO, {"lora_rank": 2}, marks=pytest.mark.slow),
        slow(llm.GRPO, {"max_new_tokens": 5, "num_epochs": 2, "num_minibatches": 2}),
    ],
)
def test_training_on_several_packs_is_training_on_padded_rows(kind, options, monkeypatch):
    def reward(reply, example):
        return sum(map(ord, reply)) % 7

    rows = [
        {"prompt": f"{k} " * (1 + k % 3), "chosen": "yes " * (1 + k % 4), "rejected": "yes no"}
        for k in range(20)
    ]
    task = llm.TextTask([row | {"completion": row["chosen"]} for row in rows], reward=reward)
    trainer = kind(model=str(CHECKPOINTS / "qwen3"), batch_size=6, optimizer="sgd", **options)
    # At a rate of 0.5, GRPO's eight updates magnify a last bit of the weights 160 times.
    trainer = trainer.replace(learning_rate=0.1, micro_batch_size=2)

    def train():
        state = trainer.init(KEY, task)
        for iteration in range(2):
            state, metrics = trainer.step(KEY, task, state, jnp.int32(iteration))
        return state.weights.params, to_numbers(as_tallies(metrics))

    padded = train()
    monkeypatch.setattr(sizing, "is_packed", lambda architecture: True)
    monkeypatch.setattr(packing.updates, "learn", None)
    in_packs = train()
    assert_trees_close(in_packs[0], padded[0], atol=2e-6)
    # The gap's true value is 0, and each way has its own rounding: a last bit of it is 1e-6.
    assert all(metrics.pop("sampler_gap", 0) < 5e-6 for _, metrics in (in_packs, padded))
    assert in_packs[1] == pytest.approx(padded[1], rel=1e-4, abs=1e-6)
