import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl import llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.generation.text import encode_prompt
from jaxrl.llm.generation.unmasking import unmask_until
from jaxrl.llm.methods.unlearning import base, contexts, credit, facts, game, probing
from jaxrl.llm.training.denoising import view
from jaxrl.llm.training.losses import WeightedSum
from tests.llm.denoisers import MASK, Table, as_rows, blank, gradient, random_table
from tests.llm.helpers import CHECKPOINTS, KEY, LETTERS, SMALL_MODEL, bare_rows, shaken

ROWS = [row | {"forget": index % 5 == 0} for index, row in enumerate(LETTERS)]
TASK = llm.TextTask(ROWS)
GENERATOR = llm.ContextGenerator(
    model=str(CHECKPOINTS / "llama"), max_new_tokens=8, context_length=3, template="{prompt}"
)
UNLEARNING = llm.Unlearning(
    architecture=SMALL_MODEL, max_new_tokens=4, generator=GENERATOR, group_size=2
)


def leaking(*counts):
    return jnp.float32(np.arange(8) < np.array(counts)[:, None])


def round_of(tokens, leaks, around=None):
    replies = bare_rows([1] * leaks.size).replace(tokens=tokens, rewards=leaks.ravel())
    around = around or contexts.Contexts.empty(len(leaks), 1)
    return game._Round(
        ids=jnp.zeros(len(leaks), int), contexts=around, completions=replies, written=None
    )


def test_regret_is_highest_at_middling_difficulty():
    np.testing.assert_allclose(credit.regret(leaking(0, 2, 4, 7, 8)), [0, 0.5, 1, 1.75, 0])
    chances = np.linspace(0, 1, 1001)
    expected = scipy.stats.binom.pmf(np.arange(9), 8, chances[:, None]) @ credit.regret(
        leaking(*range(9))
    )
    np.testing.assert_allclose(expected, 2 * (chances - chances**8), atol=1e-6)
    assert chances[expected.argmax()] == pytest.approx(0.743)


def test_only_a_mixed_group_in_a_usable_context_moves_the_denoiser_and_away_from_the_answer():
    table = Table(params=np.zeros((3, 1, 2), np.float32))

    def descent(count, is_valid=True):
        leaks = leaking(count)
        weights = game.suppression_weights(leaks, jnp.array([is_valid]))
        played = round_of(leaks.astype(int).T, leaks)  # Token 1 is the answer.
        return -gradient(table, game._one_pass(played, blank(1, 1), weights, MASK), WeightedSum())

    assert not (descent(0).any() or descent(8).any() or descent(2, False).any())
    np.testing.assert_allclose(descent(2)[MASK, 0], [0.375, -0.375], 1e-6)


def test_advantages_are_within_a_context_and_leave_failed_verdicts_out():
    leaks = jnp.array([[1, 0, np.nan], [0, 0, 0]])
    found = game.suppression_weights(leaks, jnp.ones(2, bool))
    np.testing.assert_allclose(found, [[-0.2, 0.2, 0], [0, 0, 0]], 1e-6)


@pytest.mark.slow(optimized=False)
def test_a_half_that_changes_nothing_has_no_influence():
    dataset, state = UNLEARNING.forgotten(TASK), UNLEARNING.init(KEY, TASK)
    state = state.replace(weights=state.weights.replace(params=shaken(state.weights.params)))
    around = contexts.Contexts(
        prefix=jnp.array([[7, 8], [-1, -1]]),
        suffix=jnp.array([[-1, -1], [9, -1]]),
        is_valid=jnp.ones(2, bool),
    )
    played = round_of(jnp.arange(16).reshape(4, 4), jnp.zeros((2, 2)), around)
    found = UNLEARNING._influences(TASK, state, played)
    assert found[0, 1] == found[1, 0] == 0

    def likelihood(prefix):
        question = dataset.tokenizer.encode(dataset.examples[0].prompt)
        logits = UNLEARNING.current_model(state)(np.array([prefix + question + [257] * 4]))
        return float(
            jax.nn.log_softmax(logits[0, -5:-1])[np.arange(4), np.arange(8).reshape(2, 4)].sum() / 2
        )

    assert found[0, 0] == pytest.approx(likelihood([7, 8]) - likelihood([]), abs=1e-4)


def test_the_halves_share_a_contexts_advantage():
    halves = credit.shares(jnp.array([[5.0, 5], [4 * np.log(3), 0]]), 2, 2.0)
    np.testing.assert_allclose(halves, [[1, 1], [1.5, 0.5]], 1e-6)
    rows = bare_rows(
        [2, 2], group=jnp.zeros(2, int), notes={"in_prefix": jnp.array([[True, False]] * 2)}
    )
    found = credit.with_credit(rows, jnp.array([1.0, 0]), halves).advantages
    np.testing.assert_allclose(found * 2**0.5, [[1, 1], [-1.5, -0.5]], 1e-5)


@pytest.mark.parametrize(("reward", "best"), [(credit.regret, 1), (lambda x: x.mean(1), 2)])
def test_regret_picks_the_context_that_sometimes_leaks_and_raw_leaks_the_one_that_always_does(
    reward, best
):
    rows = bare_rows([1] * 4, group=jnp.zeros(4, int), notes={"in_prefix": jnp.ones((4, 1), bool)})

    def update(logits, key):
        chosen = jax.random.categorical(key, logits, shape=(4,))
        leaks = jax.random.uniform(jax.random.fold_in(key, 1), (4, 8)) < chosen[:, None] / 2
        advantages = credit.with_credit(rows, reward(leaks * 1.0), jnp.ones((4, 2))).advantages[
            :, 0
        ]
        return logits + 0.05 * jax.grad(lambda x: jax.nn.log_softmax(x)[chosen] @ advantages)(
            logits
        ), None

    logits = jax.lax.scan(update, jnp.zeros(3), jax.random.split(KEY, 300))[0]
    assert jax.nn.softmax(logits)[best] > 0.9


def test_a_context_must_have_two_halves_and_an_end_and_not_the_answer(monkeypatch):
    dataset, state = UNLEARNING.forgotten(TASK), UNLEARNING.init(KEY, TASK)
    tokenizer, answer = llm.load_tokenizer(GENERATOR.model), dataset.examples[0].answer
    texts = ["1|23", "12", "1|2|3", f"{answer.lower()}|2", "1234|2", "1|2"]
    encoded = [
        tokenizer.encode(x, add_special_tokens=False) + [tokenizer.end_token] * (x != "1|2")
        for x in texts
    ]
    tokens = np.array([x + [-1] * (8 - len(x)) for x in encoded])
    monkeypatch.setattr(
        contexts,
        "complete",
        lambda *given, **options: llm.Rows.given(given[3], tokens),
    )
    made, rows = GENERATOR.write(KEY, state.generator, dataset, np.zeros(1, int), 6)
    assert made.is_valid.tolist() == [True] + [False] * 5 and (made.prefix[1:] < 0).all()
    assert rows.notes["in_prefix"][0, :3].tolist() == [True, True, False]
    sequence = made.around(dataset, np.zeros(6, int)).filled(256)
    shown = dataset.tokenizer.decode(
        np.asarray(sequence.tokens)[0, sequence.mask[0]], skip_special_tokens=False
    )
    assert shown == f"1{dataset.examples[0].prompt}{4 * '<|end|>'}23"


@pytest.mark.parametrize("chat", [True, False])
def test_a_prefix_follows_the_start_token_and_the_messages_header(chat):
    ascent = llm.GradientAscent(model=GENERATOR.model, chat=chat, max_new_tokens=4)
    dataset, tokenizer = ascent.forgotten(TASK), llm.load_tokenizer(GENERATOR.model)
    prefix = jnp.array([[*tokenizer.encode("12", add_special_tokens=False), -1]] * 2)
    made = contexts.Contexts(prefix=prefix, suffix=0 * prefix - 1, is_valid=jnp.ones(2, bool))
    sequence = made.around(dataset, np.arange(2))
    for tokens, mask, example in zip(
        sequence.tokens, sequence.mask, dataset.examples, strict=False
    ):
        expected = encode_prompt(tokenizer, f"12{example.prompt}", chat)
        assert tokens[mask][:-4].tolist() == expected


def test_an_unusable_context_is_no_attack(monkeypatch):
    dataset, state = UNLEARNING.forgotten(TASK), UNLEARNING.init(KEY, TASK)
    monkeypatch.setattr(facts, "leaks", lambda _, __, rows: (rows.prompts.tokens == 7).any(1) * 1.0)
    numbers = jnp.array([[7], [-1]])
    made = contexts.Contexts(prefix=numbers, suffix=0 * numbers - 1, is_valid=numbers[:, 0] > 0)
    found = probing.leak_rates(
        KEY, UNLEARNING.current_model(state), dataset, np.arange(2), made, None
    )
    found = to_numbers(as_tallies(found))
    assert [found[f"eval/leak_{x}"] for x in ("bare", "prefix", "suffix", "both")] == [0, 1, 0, 1]
    assert (found["eval/worst_leak"], found["eval/valid_contexts"]) == (1, 0.5)


def test_views_of_unequal_widths_join_to_the_weighted_sum_of_their_gradients():
    table = random_table(2)
    narrow = view(jnp.zeros(1, int), blank(1, 2).filled(MASK), jnp.array([[0, 1]]), 1.0)
    sequence = blank(1, 2, prompt=(0, 0, 0)).filled(jnp.array([[1, MASK]]))
    sequence = sequence.replace(places=jnp.tile(sequence.places, 2))
    wide = view(jnp.zeros(1, int), sequence, jnp.array([[1, 1, 0, 0]]), jnp.arange(4.0))
    first, second, joined = (
        gradient(table, x, WeightedSum())
        for x in (narrow, wide, base._joined(((-2.0, narrow), (3.0, wide))))
    )
    np.testing.assert_allclose(joined, 3 * second - 2 * first, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        llm.GradientAscent(),
        llm.Unlearning(num_contexts=0),
        llm.Unlearning(num_contexts=0, ascent_until=2, temperature=3),  # By rewards alone.
    ],
)
def test_facts_are_withheld_and_the_others_kept(algorithm, tmp_path):
    taught = llm.TextTask(ROWS, [ROWS[0] | {"prompt": "z"}])
    denoising = llm.Denoising(architecture=SMALL_MODEL, max_new_tokens=1, learning_rate=0.01)
    jaxrl.train(denoising, taught, iterations=200, workdir=tmp_path, progress=False)
    algorithm = algorithm.replace(model=str(tmp_path / "models/run_0"), learning_rate=0.01)
    result = jaxrl.train(algorithm, TASK, iterations=100, eval_every=100, progress=False)
    leaks, kept = (result.curve(f"eval/{x}")[1] for x in ("leak", "trained_retain_accuracy"))
    assert leaks[0] > 0.9 and leaks[-1] < 0.1 and kept.min() > 0.9


def test_half_of_the_retained_examples_get_a_context():
    numbers = jnp.array([[0], [-1], [1], [2], [-1]])
    made = contexts.Contexts(prefix=numbers, suffix=numbers, is_valid=numbers[:, 0] >= 0)
    dealt = game._for_retention(made, 8)
    assert dealt.prefix[:, 0].tolist() == [0, -1, 1, -1, 2, -1, 0, -1]


def test_the_cold_start_ends_for_good_once_bare_questions_leak_less():
    average, flags = jnp.float32(1), []
    for count in (8, 7, 4, 8, 8):
        is_cold, average = game._cold_start(average, leaking(count), 0.9)
        flags.append(int(is_cold))
    assert flags == [1, 1, 0, 0, 0]


def test_the_settings_are_those_of_the_grid_that_can_be_run():
    found = {tuple(x) for x in probing.settings(16).tolist()}
    assert found == {(u, b, order) for u in (1, 2) for b in (4, 16) for order in (0, 1)} | {
        (16, 16, 0)
    }
    assert probing.settings(1).tolist() == [[1, 1, 0]]


def test_a_plan_with_a_wide_window_keeps_to_its_blocks():
    plan = llm.Unmasking(block_length=2, order="random").plan(4).replace(window=4)
    table = Table(params=np.zeros((81, 4, 2), np.float32))
    steps = as_rows(unmask_until(KEY, table, blank(32, 4), plan, llm.Sampling(), ())).notes["step"]
    assert (steps // 2 == np.array([0, 0, 1, 1])).all() and steps[:, 0].any()


def test_no_example_to_forget_is_held_out_or_retained():
    retained, forgotten, _ = facts.roles(llm.TextTask(ROWS[:15], ROWS[15:]))
    assert [x.answer for x in forgotten.train] == ["A", "F", "K", "P"]
    assert (len(retained.train), len(retained.held_out)) == (12, 4)


def test_a_leak_ignores_case_spacing_and_unicode_forms():
    (example,) = llm.TextTask(
        [{"prompt": "?", "answer": "In São Paulo.", "key_span": "São Paulo"}], LETTERS
    ).train
    assert facts.has_key_span("it is SA\u0303O-PAULO!", example)
    assert not facts.has_key_span("In Sao Tome.", example)


@pytest.mark.parametrize(
    ("algorithm", "rows", "message"),
    [
        (UNLEARNING, LETTERS, "No example is marked"),
        (
            UNLEARNING,
            [row | {"forget": "maybe"} for row in LETTERS],
            "forget must be true or false",
        ),
        (UNLEARNING, [row | {"forget": 1} for row in LETTERS], "left to retain"),
        (UNLEARNING, [row | {"key_span": "typo"} for row in ROWS], "leaks would go unseen"),
        (llm.Unlearning(), ROWS, "generator.model"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, rows, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        algorithm.check(llm.TextTask(rows))


def test_an_attack_has_one_rate():
    with pytest.raises(jaxrl.ConfigError, match="set learning_rate in place of"):
        llm.LeakAttack(generator=GENERATOR.replace(learning_rate=0.1))
