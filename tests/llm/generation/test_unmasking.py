import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.generation import unmasking
from jaxrl.llm.generation.unmasking import MaskedSequence, unmask_until
from jaxrl.llm.training.denoising import noised
from jaxrl.llm.training.micro_batches import token_scores
from tests.llm.denoisers import Table, blank, random_table
from tests.llm.helpers import KEY, logits_of, tiny


def draw(model, sequence, ends=(), sampling=None, **options):
    plan = llm.Unmasking(**options).plan(sequence.places.shape[1])
    return unmask_until(KEY, model, sequence, plan, sampling or llm.Sampling(), ends)


def constant(*probabilities):
    length = len(probabilities)
    return Table(params=np.tile(np.log(np.float32(probabilities)), (3**length, 1, 1)))


@pytest.mark.parametrize("order", ["random", "confidence", "entropy"])
def test_each_step_reveals_its_share_of_the_current_block(order):
    drawn = draw(tiny(causal=False), blank(16, 8), steps=4, block_length=4, order=order)
    assert (np.sort(drawn.step[:, :4]) == [0, 0, 1, 1]).all()
    assert (np.sort(drawn.step[:, 4:]) == [2, 2, 3, 3]).all()
    assert drawn.tokens.max() < 12


def test_a_random_order_gives_the_exact_distribution():
    table = random_table(2)
    p = jax.nn.softmax(table.params)
    exact = [
        (p[8, 0, a] * p[a + 6, 1, b] + p[8, 1, b] * p[2 + 3 * b, 0, a]) / 2
        for b in range(2)
        for a in range(2)
    ]
    drawn = draw(table, blank(20_000, 2), order="random")
    np.testing.assert_allclose(
        np.bincount(drawn.tokens @ np.array([1, 2])) / 20_000, exact, atol=0.012
    )


def test_confidence_selects_on_the_drawn_token_and_entropy_does_not():
    model, sequence = constant((0.7, 0.3), (0.6, 0.4)), blank(20_000, 2)
    drawn = draw(model, sequence, order="confidence")
    goes_first = drawn.step[:, 0] == 0
    assert not drawn.tokens[goes_first, 0].any() and goes_first.mean() == pytest.approx(
        0.7, abs=0.012
    )
    assert (draw(model, sequence, order="entropy").step == np.array([0, 1])).all()


def test_positions_that_are_drawn_in_parts_keep_their_places_and_are_independent(monkeypatch):
    monkeypatch.setattr(unmasking, "MOST_LOGITS", 2 * 10_001 * 2)  # Two positions in a part.
    chances = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    drawn = draw(constant(*zip(1 - chances, chances, strict=True)), blank(10_001, 5), steps=1)
    expected = np.log(np.where(drawn.tokens, chances, 1 - chances))
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-5)
    np.testing.assert_allclose(np.cov(drawn.tokens.T), np.diag(chances - chances**2), atol=0.01)


def test_a_block_of_end_tokens_ends_the_reply_without_more_draws():
    sure, greedy = [(0.9, 0.1), (0.1, 0.9)], llm.Sampling(temperature=0)
    model = constant(*(sure[x] for x in (0, 1, 1, 1, 0, 0)))
    drawn = draw(model, blank(1, 6), (1,), greedy, block_length=2)
    assert drawn.tokens.tolist() == [[0, 1, 1, 1, 1, 1]] and drawn.step[0, 4:].tolist() == [6, 6]
    assert drawn.mask.tolist() == [[True, True, False, False, False, False]]


def test_the_gap_sees_both_sides_and_no_padding():
    model = tiny(causal=False)

    def logits(before, after):
        before, after = np.array([before]), np.array([after])
        sequence = MaskedSequence.around((before, before >= 0), 2, (after, after >= 0)).filled(12)
        assert np.asarray(sequence.tokens)[sequence.mask].tolist() == [3, 4, 12, 12, after.max()]
        return model.logits(sequence.hidden(model))

    plain = logits([3, 4], [5])
    np.testing.assert_allclose(logits([3, -1, 4, -1], [-1, 5, -1]), plain, atol=1e-5)
    np.testing.assert_allclose(
        plain, logits_of(model, np.array([[3, 4, 12, 12, 5]]))[:, 1:3], atol=1e-5
    )
    assert np.abs(logits([3, 4], [6]) - plain).max() > 0.01


def test_a_uniform_predictor_has_the_loss_ln_v():
    model = Table(params=np.zeros((3**4, 4, 2), np.float32))
    reply = jnp.zeros((40_000, 4), jnp.int32)
    rows = noised(KEY, reply[:, 0], blank(40_000, 4), reply, 2)
    assert not (rows.prompts.tokens[:, 0] == 2).any()
    assert ((rows.prompts.tokens[:, 1:] == 2) == (rows.advantages > 0)).all()
    losses = -(rows.advantages * token_scores(model, rows, llm.Sampling())[0]).sum(1)
    assert losses.mean() == pytest.approx(np.log(2), rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "steps=5 must divide"),
        ({"block_length": 5}, "block_length=5 must divide"),
        ({"steps": 2, "block_length": 3}, "multiple of the 4 blocks"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        llm.Unmasking(**options).plan(12)
