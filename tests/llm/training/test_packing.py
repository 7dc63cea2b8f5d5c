"""Trees of tokens give what padded rows give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.training import packing, sizing
from jaxrl.llm.training.rows import Prompts
from jaxrl.llm.training.token_trees import Layout, Size
from tests.helpers import assert_trees_close
from tests.llm.helpers import CHECKPOINTS, KEY, logits_of, tiny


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


@pytest.mark.parametrize("per_prompt", [1, 2])
def test_each_token_is_scored_once_after_exactly_the_tokens_before_it(per_prompt):
    for seed in range(60):
        prompts, rows = random_rows(seed, per_prompt)
        most, scored = 1 + seed % 6, np.zeros(rows.mask.shape, int)
        for tree, places in Layout(rows).packs(Size(8 + seed % 20, 3 + seed % 11), most):
            scored += places >= 0
            assert len(set(np.nonzero(places >= 0)[0] // per_prompt)) <= most
            for row, column in np.argwhere(places >= 0):
                node, nodes = tree.sources[places[row, column]], np.arange(len(tree.tokens))
                seen = (nodes <= node) & (node < tree.ends)
                before = prompts[row // per_prompt] + rows.tokens[row, :column].tolist()
                assert tree.tokens[seen].tolist() == before
                assert tree.depths[seen].tolist() == list(range(len(before)))
                assert tree.targets[places[row, column]] == rows.tokens[row, column]
        np.testing.assert_array_equal(scored, rows.mask)


def test_a_shared_start_is_read_once_and_a_long_prompt_gets_a_larger_pack():
    tokens, mask = llm.pad_left([[7, 7, 7, 1], [7, 7, 7, 2], [7, 7, 7, 3], [7, 7, 7] + [4] * 20])
    prompts = Prompts(ids=np.arange(4), tokens=tokens, mask=mask)
    layout = Layout(llm.Rows.given(prompts, np.full((4, 2), 5)))
    dealt = layout.deal(Size(3 + 3 * 2, 6), 4)
    assert [(size, sorted(rows)) for size, rows in dealt] == [((9, 6), [0, 1, 2]), ((36, 6), [3])]


def test_the_log_probabilities_are_those_of_whole_sequences():
    model, (prompts, rows) = tiny(), random_rows(3, 2)
    tokens, mask = llm.pad_left([prompts[k // 2] + x.tolist() for k, x in enumerate(rows.tokens)])
    log_probs = jax.nn.log_softmax(logits_of(model, tokens, mask))[:, -8:-1]
    expected = np.take_along_axis(log_probs, rows.tokens[..., None], 2)[..., 0] * rows.mask
    np.testing.assert_allclose(
        packing.log_probs_of(model, rows, Size(32, 16), 6), expected, 0, 2e-5
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (llm.SFT, {"lora_rank": 2}),
        pytest.param(llm.SFT, {"averaging": "sequence", "remat": True}, marks=pytest.mark.slow),
        pytest.param(llm.DPO, {"lora_rank": 2}, marks=pytest.mark.slow),
    ],
)
def test_training_on_several_packs_is_training_on_padded_rows(kind, options, monkeypatch):
    rows = [
        {"prompt": f"{k} " * (1 + k % 3), "chosen": "yes " * (1 + k % 4), "rejected": "yes no"}
        for k in range(20)
    ]
    task = llm.TextTask([row | {"completion": row["chosen"]} for row in rows])
    trainer = kind(model=str(CHECKPOINTS / "qwen3"), batch_size=6, optimizer="sgd", **options)
    trainer = trainer.replace(learning_rate=0.5, micro_batch_size=2)

    def train():
        state = trainer.init(KEY, task)
        for iteration in range(2):
            state, metrics = trainer.step(KEY, task, state, jnp.int32(iteration))
        return state.weights.params, to_numbers(as_tallies(metrics))

    padded = train()
    monkeypatch.setattr(sizing, "is_tiny", lambda architecture: False)
    monkeypatch.setattr(packing.updates, "learn", None)
    packed = train()
    assert_trees_close(packed[0], padded[0], atol=1e-5)
    assert packed[1] == pytest.approx(padded[1], rel=1e-4, abs=1e-6)
