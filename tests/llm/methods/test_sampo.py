import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.envs.text.grids import KeyDoorGame, SokobanGame
from jaxrl.llm.training import episodes
from jaxrl.llm.training.rows import reward_faults, with_rewards
from jaxrl.llm.training.updates import Totals
from tests.helpers import assert_trees_equal
from tests.llm.helpers import KEY, LETTERS, bare_rows, loss_gradient, scripted_context

NO_KL = {"kl_weight": None, "entropy_weight": 0}


def turns(episodes, width, groups=None):
    """An episode lists (observation, reward, is invalid). Dead turns hold nonsense."""
    padded = np.array([[*x, *[(1, 99, 1)] * (width - len(x))] for x in episodes], float)
    seen, rewards, invalid = padded.reshape(-1, 3).T
    return bare_rows(
        [turn < len(x) for x in episodes for turn in range(width)],
        1,
        group=jnp.repeat(jnp.array(groups or [0] * len(episodes)), width),
        turn=jnp.tile(jnp.arange(width), len(episodes)),
        rewards=jnp.repeat(jnp.array([sum(t[1] for t in x) for x in episodes], float), width),
        notes={"observation": seen.astype(int), "turn_reward": rewards, "is_invalid": invalid > 0},
    )


@pytest.mark.parametrize("width", [3, 5])
def test_the_episode_mean_is_over_rows_and_dead_turns_change_nothing(width):
    rows = turns([[(1, 0, 0), (2, 10, 0)], [(1, 0, 0), (3, 0, 0), (4, 0, 0)]], width)
    found = jax.jit(llm.StepAdvantage(standardize=False).__call__)(rows)
    np.testing.assert_allclose(found[rows.is_live], [10.75, 6, -8.75, -4, -4], rtol=1e-6)
    assert not found[~rows.is_live].any()


def test_step_advantages_match_a_plain_loop_on_random_episodes():
    rng, groups = np.random.default_rng(0), [0, 0, 0, 1, 1, 1]
    episodes = [rng.integers(0, [3, 5, 2], (rng.integers(1, 5), 3)).tolist() for _ in groups]
    flat = [
        (group, seen, sum(t[1] for t in x) - 0.3 * bad, to_go - 0.3 * bad)
        for group, x in zip(groups, episodes, strict=True)
        for k, (seen, _, bad) in enumerate(x)
        for to_go in [sum(0.5**j * t[1] for j, t in enumerate(x[k:]))]
    ]

    def relative(row, shared, column):
        peers = [x[column] for x in flat if x[:shared] == row[:shared]]
        return (row[column] - np.mean(peers)) / (np.std(peers, ddof=1) + 1e-6) if peers[1:] else 0

    rows = turns(episodes, 4, groups)
    found = jax.jit(llm.StepAdvantage(discount=0.5, step_weight=2, invalid_penalty=0.3).__call__)(
        rows
    )
    expected = [relative(row, 1, 2) + 2 * relative(row, 2, 3) for row in flat]
    np.testing.assert_allclose(found[rows.is_live], expected, atol=1e-4)


def test_a_reply_has_one_ratio():
    rows = bare_rows([2], advantages=jnp.ones(1))
    ours = loss_gradient(llm.SequenceClippedLoss(**NO_KL), [[0.5, -0.5]], rows)
    np.testing.assert_allclose(ours, [[-0.5, -0.5]], rtol=1e-6)
    assert loss_gradient(llm.ClippedLoss(), [[0.5, -0.5]], rows)[0, 0] == 0


def test_a_dead_turn_neither_learns_nor_dilutes_the_others():
    rows = bare_rows([2, 0], advantages=jnp.array([1.0, 9]))
    found = loss_gradient(llm.SequenceClippedLoss(**NO_KL), [[0.5, -0.5], [3, 3]], rows)
    np.testing.assert_allclose(found, [[-0.5, -0.5], [0, 0]], rtol=1e-6)


def test_a_ratio_below_the_range_stops_only_a_negative_advantage():
    rows = bare_rows([2, 2], advantages=jnp.array([-1.0, 1]))
    found = loss_gradient(llm.SequenceClippedLoss(**NO_KL), jnp.full((2, 2), -0.01), rows)
    assert not found[0].any()
    np.testing.assert_allclose(found[1], -np.exp(-0.01) / 4, rtol=1e-6)


def test_the_exponent_and_the_divergence_are_capped_and_entropy_is_a_bonus():
    loss = llm.SequenceClippedLoss(kl_weight=0.5, entropy_weight=0.25)
    rows = bare_rows([2, 1], advantages=jnp.array([0, -1e-4]))
    rows = rows.replace(reference_log_probs=jnp.array([[1.0, 200], [50, 7]]))
    value, _ = loss(
        jnp.array([[0.0, 0], [50, 0]]), jnp.full((2, 2), 2.0), rows, Totals.of(rows.mask, 2)
    )
    assert value == pytest.approx((0.5 * (np.e - 2 + 10) / 2 + 1e-4 * np.exp(10)) / 2 - 0.5, 1e-5)


@pytest.mark.parametrize(
    ("varied", "iteration", "kept", "rounds"),
    [
        ([], 15, [6, 7, 8], 3),
        ([1, 3, 5], 15, [1, 3, 5], 2),
        ([1], 15, [1, 6, 7], 3),
        ([], 14, [0, 1, 2], 1),
    ],
)
def test_the_filter_refills_and_always_returns_a_whole_batch(varied, iteration, kept, rounds):
    serials = iter(range(99))

    def play(prompts, group_size):
        return [x for n in map(next, [serials] * 3) for x in (n, n + 0.5 * (n in varied))]

    grpo, part = llm.GRPO(batch_size=3, group_size=2), llm.GroupFilter()
    context = scripted_context(grpo, llm.TextTask(LETTERS), play, iteration)
    _, rows, metrics = part.collect(KEY, part.init(KEY, context), context)
    assert rows.rewards[::2].tolist() == kept and rows.group.tolist() == [0, 0, 1, 1, 2, 2]
    assert (metrics["rounds"], metrics["nonfinite/rewards"].attempts) == (rounds, 6 * rounds)


@pytest.mark.parametrize(("last_length", "rounds"), [(0, 3), (1, 1)])
def test_a_dead_turn_does_not_make_a_group_of_successes_vary(last_length, rounds):
    rows = bare_rows([1, 1, last_length], group=jnp.zeros(3, int), rewards=jnp.array([9.0, 9, 0]))
    grpo, part = llm.GRPO(batch_size=1, group_size=3), llm.GroupFilter(warmup_iterations=0)
    context = scripted_context(grpo, llm.TextTask(LETTERS), lambda *_: rows)
    assert part.collect(KEY, part.init(KEY, context), context)[2]["rounds"] == rounds


class Countdown(llm.TextEnvironment):
    """Pays for each reply that repeats the number shown, and breaks at 7."""

    max_turns, history, max_prompt_tokens = 3, 1, 20

    def reset(self, example):
        return example["from"], str(example["from"])

    def step(self, state, reply):
        paid = float(reply == str(state)) / (state != 7)
        observation = "long" * 9 if state == 5 else str(state - 1)
        return llm.Turn(
            state=state - 1,
            observation=observation,
            reward=paid,
            is_over=state == 1,
            is_valid=state != 3,
        )


def echo(key, model, prompts, mask, *, end_tokens, **options):
    tokens = jnp.stack([prompts[:, -1], jnp.full(len(prompts), end_tokens[0])], 1)
    ones = jnp.ones(tokens.shape)
    return llm.Completions(tokens=tokens, mask=ones > 0, log_probs=-ones, entropies=ones)


def test_episodes_become_rows_alike_from_python_and_compiled(monkeypatch, caplog):
    monkeypatch.setattr(episodes, "sample", echo)
    examples = [{"prompt": "Go", "from": x} for x in (2, 4, 8, 5, 9)]
    task = llm.TextTask(examples[:4], examples[4:], environment=Countdown())
    dataset = llm.GRPO(max_new_tokens=2).dataset(task)

    def play(key):
        options = {"group_size": 1, "sampling": None, "max_new_tokens": 2}
        return llm.MultiTurn()(key, None, dataset, dataset.prompts(np.arange(4)), **options)

    rows = play(KEY)
    assert_trees_equal(jax.jit(play)(KEY), rows)
    shown = [
        dataset.tokenizer.decode(x[y])
        for x, y in zip(rows.prompts.tokens, rows.prompts.mask, strict=True)
    ]
    assert shown[3:6] == ["Go\n\n4", "Go\n\n4\n4\n3", "Go\n\n3\n3\n2"]
    assert (
        rows.group.tolist() == np.repeat(range(4), 3).tolist()
        and rows.turn.tolist() == [0, 1, 2] * 4
    )
    np.testing.assert_array_equal(rows.rewards[:9], [2, 2, 0, 3, 3, 3, np.nan, np.nan, 0])
    scored = with_rewards(rows, rows.rewards)
    assert (
        scored.is_live.tolist() == [1, 1, 0, 1, 1, 1] + [0] * 6 and reward_faults(scored).count == 3
    )
    numbers = to_numbers(as_tallies(llm.MultiTurn().describe(scored)))
    assert numbers.pop("nonfinite/episodes") == 2
    assert numbers == {"train/success": 1 / 4, "train/turns": 8 / 4, "train/invalid": 1 / 8}
    assert (
        caplog.text.count("ZeroDivisionError") == 1 and "max_prompt_tokens allows 20" in caplog.text
    )


def played(game, grid, moves):
    for move in moves.split():
        grid = (turn := game.step(grid, move)).state
    return grid, turn.reward, turn.is_over, turn.is_valid


def test_the_door_needs_the_key_and_edges_and_walls_block():
    game, grid = KeyDoorGame(), "KAD\n.#.\n..."
    assert played(game, grid, "right up down") == (grid, 0, False, True)
    assert played(game, grid, "left left") == ("B.D\n.#.\n...", 0, False, True)
    assert played(game, grid, "Left right right")[1:3] == (10, True)
    assert played(game, grid, "upward") == (grid, 0, False, False)
    assert game.step(grid, "Not right, so left.").state[0] == "B"


def test_boxes_are_pushed_one_at_a_time_and_targets_stay():
    game = SokobanGame()
    assert played(game, "AXXO\n...O", "right")[0] == "AXXO\n...O"
    assert played(game, "AXO.\n.XO.", "right right down")[0] == "..OX\n.Xa."
    assert played(game, "AXO\n.XO", "right left down right") == ("..x\n.Ax", 10, True, True)
    assert played(game, ".AX\nO..", "right")[0] == ".AX\nO.."


@pytest.mark.parametrize("name", ["KeyDoor", "Sokoban"])
def test_every_layout_can_be_won_and_a_clean_solver_teaches_that(name):
    task = envs.make(name, train_size=20, held_out_size=5)
    lessons = envs.make(name, train_size=20, held_out_size=5, solver_noise=0.0)
    moves = {x.terse_prompt: x.answer for x in (*lessons.train, *lessons.held_out)}
    assert not {x.key for x in task.train} & {x.key for x in task.held_out}
    for example in task.train:
        grid = example.terse_prompt
        for _ in range(12):
            if (turn := task.environment.step(grid, moves[grid])).is_over:
                break
            grid = turn.state
        assert turn.reward == 10 and example.prompt.endswith(example.terse_prompt)


def test_an_environment_that_cannot_start_is_refused_by_example():
    with pytest.raises(jaxrl.ConfigError, match=r"In example 0: .* KeyError\('from'\)"):
        llm.TextTask(LETTERS, environment=Countdown())
    with pytest.raises(jaxrl.ConfigError, match=r"must be a llm\.TextEnvironment"):
        llm.TextTask(LETTERS, environment=Countdown)
