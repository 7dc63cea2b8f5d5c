import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError, envs, mean_field
from jaxrl.core.config import list_options
from jaxrl.mean_field.validation import check_game
from tests.mean_field.helpers import TINY_NETWORK, small

UNIFORM = np.full((4, 2), 0.5)


class Ring(mean_field.MeanFieldGame):
    num_states, num_actions, horizon = 4, 2, 3

    def move(self, state, action, now):
        return (state + action) % 4

    def reward(self, state, action, now, after):
        return state - now.distribution[state]


def ring(**changes):
    return type("Ring", (Ring,), changes)()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"move": lambda _, s, a, now: s + a},
            r"Ring.move gives the index 4, but states go from 0 to 3 \(at time 0, state 3, action",
        ),
        ({"disturb": lambda _, s, now: s - (now.time == 2)}, r"disturb .* -1.*time 2, state 0\)"),
        ({"move": lambda _, s, a, now: ([0, s], [0.5, 0.4 + 0.1 * a])}, "sum to 0.9, not to 1"),
        ({"disturb": lambda _, s, now: ([0, s], [1.5, -0.5])}, "include -0.5, but none may be"),
        ({"initial_distribution": lambda _, z: [1, 1, 0, 0]}, "initial_distribution .* sum to 2"),
        (
            {"initial_distribution": lambda _, z: [0.5, 0.5]},
            r"must give 4 shares, not \[0.5, 0.5\]",
        ),
        ({"move": lambda _, s, a, now: s / 2}, r"move must give one integer index.*float32\[\]"),
        ({"move": lambda _, s, a, now: ([0, 1], [1.0])}, "equally long vectors"),
        ({"move": lambda _, s, a, now: None}, "move must give"),
        ({"reward": lambda _, s, a, now, after: now.distribution}, "reward must give a scalar"),
        ({"reward": lambda _, s, a, *x: jnp.log(s)}, "reward gives -inf.*time 0, state 0"),
        ({"terminal_reward": lambda _, s, a, *x: 0 / a}, "terminal_reward gives nan.*time 2"),
        ({"observe": lambda _, now: [1 / now.time]}, r"observe gives \[inf\]"),
        ({"list_noise": lambda _: [(0.5, np.zeros(4))]}, "list_noise .* sum to 0.5"),
        ({"list_noise": lambda _: [np.zeros(4)]}, r"pairs \(probability, path\)"),
        ({"draw_noise": lambda _, key: jnp.zeros(3)}, r"horizon \+ 1 = 4 entries"),
        ({"draw_noise": lambda _, key: np.random.default_rng().random(4)}, "with jax.random"),
        ({"list_noise": lambda _: [(0.5, {x: np.zeros(4)}) for x in "ab"]}, "different keys"),
        ({"reward": lambda _, s, *x: np.ones(4)[s]}, "Ring.reward uses a traced value"),
        ({"move": lambda _, s, a, now: s if a else 0}, "Ring.move uses .* jnp.where for `if`"),
        ({"state_features": lambda _, s: 1 / (s - 2)}, "not finite for state 2"),
        ({"horizon": 3.0}, "Ring.horizon=3.0 must be an int"),
        ({"horizon": None}, "Ring.horizon=None must be a whole number"),
        ({"gamma": 1.5}, "Ring.gamma=1.5"),
        ({"num_states": 10**8}, "the limit is 134,217,728"),
    ],
)
def test_a_faulty_game_is_refused_with_the_method_and_the_place(changes, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(jaxrl.RSPG(), ring(**changes), iterations=1, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow(optimized=False)
def test_a_fault_that_only_a_trained_policy_reaches_stops_the_run_and_is_then_explained():
    def disturb(_, state, now):
        return [state], [jnp.where(now.distribution[3] > 0.95, 0.5, 1.0)]

    game = ring(disturb=disturb, move=lambda _, s, a, now: 3 * (a == 1), num_actions=3)
    with pytest.raises(jaxrl.DivergedError, match="invalid_probability_index_or_reward"):
        jaxrl.train(mean_field.OnlineMirrorDescent(learning_rate=9), game, iterations=2)
    for play in (mean_field.evaluate, mean_field.roll_out):
        with pytest.raises(ConfigError, match=r"disturb .* sum to 0.5.*time 1"):
            play(np.tile([0, 1, 0], (4, 1)), game)


def test_under_jit_a_faulty_game_gives_nan_and_sampling_hides_no_wrong_total():
    game = ring(initial_distribution=lambda _, z: [1, 1, 0, 0])
    assert np.isnan(jax.jit(lambda x: mean_field.evaluate(x, game).policy_return)(UNIFORM))
    with pytest.raises(ConfigError, match="sum to 2"):
        mean_field.roll_out(UNIFORM, game, population_size=9, key=jax.random.key(0))


def test_what_a_subclass_says_is_never_silently_ignored():
    with pytest.raises(ConfigError, match="horizon would be ignored"):
        type("Short", (envs.BeachBar,), {"horizon": 3})
    with pytest.raises(ConfigError, match="draw_noise would be ignored"):
        check_game(type("Own", (envs.BeachBar,), {"draw_noise": lambda _, key: key})())
    assert ring(cost=1).describe() != ring(cost=2).describe()
    assert ring(horizon=property(lambda _: 5)).describe()["constants"]["horizon"] == 5


@pytest.mark.slow(optimized=False)
def test_a_game_as_people_write_it_trains_and_keeps_its_mass():
    game = ring(
        num_states=np.prod([2, 2]),
        horizon=np.int64(60),
        costs=functools.cached_property(lambda _: np.arange(4)),
        initial_distribution=lambda _, z: np.array([0.1, 0.2, 0.3, 0.4]),
        move=lambda _, s, a, now: (np.arange(4), now.distribution),
        disturb=lambda _, s, now: ([s, s + 9], [1, 0]),
        reward=lambda self, s, a, now, after: -jnp.asarray(self.costs)[s] - a,
        observe=lambda _, now: {"time": now.time / 60, "shares": now.distribution},
        list_noise=lambda _: zip([0.5, 0.5], [(0,) * 61, (1,) * 61], strict=True),
    )
    described = game.describe()
    result = jaxrl.train(jaxrl.SPG(**TINY_NETWORK), game, iterations=1)
    assert result.runs[0].final["eval/best_response_return"] == pytest.approx(-2 * 60, rel=1e-4)
    assert game.replace().describe() == game.describe() == described


def test_tables_and_paths_as_lists_give_what_arrays_give():
    game = ring(
        list_noise=lambda _: [(0.25, {"z": [0, 1, 1, 1]}), (0.75, {"z": [0, 0, 0, 0]})],
        reward=lambda _, s, a, now, after: a * after.noise["z"],
    )
    assert mean_field.evaluate(UNIFORM, game).policy_return == 0.25 * 1.5
    given = mean_field.evaluate([[[0, 1]] * 4] * 3, game, noise={"z": [0.0, 2.0, 0.0, 5.0]})
    assert (given.policy_return, given.exploitability) == (7, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mean_field.evaluate(UNIFORM.T, Ring()), r"shape \(3, 4, 2\) .* not \(2, 4\)"),
        (lambda: mean_field.evaluate(UNIFORM * [1, 3], Ring()), r"table\[0\] sum to 2"),
        (lambda: mean_field.evaluate(UNIFORM * np.nan, Ring()), "sum to nan"),
        (lambda: mean_field.evaluate("uniform", Ring()), "neither a mean-field policy nor"),
        (
            lambda: mean_field.evaluate(UNIFORM, Ring(), noise=[0, 0]),
            r"shape \(4,\), with an entry",
        ),
        (lambda: mean_field.evaluate(UNIFORM, Ring(), paths=0), "paths=0"),
        (lambda: mean_field.roll_out(UNIFORM, Ring(), population_size=5), "both population_size"),
        (lambda: mean_field.roll_out(UNIFORM, small("BeachBar")), "give one of its paths"),
        (lambda: envs.make("BeachBar", bar=100), "bar=100 .* at most 99"),
        (lambda: envs.make("BeachBar", slip_probabilities=[0.2] * 3), "sum to 0.6"),
        (lambda: envs.make("BeachBar", num_state=9), "Did you mean num_states"),
        (lambda: envs.make("Macroeconomy", min_income=3), "must be above min_income"),
        (lambda: envs.make("Pendulum-v1", horizon=3), "Pendulum-v1 has no options"),
        (lambda: jaxrl.PPO().check(Ring()), "what is in jaxrl.mean_field"),
        (lambda: jaxrl.RSPG().check(envs.make("Pendulum-v1")), "Pendulum-v1 is not a mean-field"),
        (lambda: mean_field.FictitiousPlay().check(small("BeachBar")), "common_noise=false"),
        (lambda: jaxrl.RSPG(hidden_sizes=()), "at least one layer"),
        (lambda: mean_field.IPPO(batch_size=999), r"must divide num_agents \* unroll_length"),
        (lambda: mean_field.MOMD(replay_size=9), "replay_size=9 must hold"),
        (
            lambda: mean_field.IPPO(num_rollouts=1, unroll_length=2, batch_size=4).check(Ring()),
            "never reach the horizon of 3",
        ),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_policy_refuses_another_games_sizes_and_states():
    policy = jaxrl.SPG(**TINY_NETWORK).init(jax.random.key(0), Ring()).policy
    with pytest.raises(ConfigError, match=r"policy has \(4, 2\) states and actions"):
        mean_field.evaluate(policy, small("LinearQuadratic"))
    with pytest.raises(ConfigError, match=r"observation of shape \(1,\), but got \(3,\)"):
        mean_field.evaluate(policy, small("BeachBar"))
    with pytest.raises(ConfigError, match="index from 0 to 3, not 4"):
        policy({"state": 4, "public": [0.5]})
    best = policy.table((), jnp.array([0.5]))[1].argmax(1)
    assert (policy({"state": [0, 1, 2, 3], "public": [[0.5]] * 4}) == best).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", envs.names("mean_field"))
def test_every_option_of_a_game_is_recorded_and_changes_its_score(name):
    base, key = small(name), jax.random.key(0)

    def score(game):
        table = jax.nn.softmax(jax.random.normal(key, (game.num_states, game.num_actions)))
        return float(mean_field.evaluate(table, game, paths=2).policy_return)

    check_game(base)
    for option in list_options(base):
        value = option.value
        if isinstance(value, tuple):
            value = value[1:] + value[:1]
        elif isinstance(value, bool):
            value = not value
        else:
            value = (
                2 if value is None else value - 1 if isinstance(value, int) else value / 3 or 0.5
            )
        changed = base.replace(**{option.name: value})
        assert envs.make(name, **changed.describe()["options"]) == changed
        assert score(changed) != score(base), option.name
