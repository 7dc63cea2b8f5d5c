"""Against the outputs of two independent implementations."""

from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import envs, mean_field
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.noise import evaluation_paths
from jaxrl.mean_field.policies import PopulationTable
from jaxrl.mean_field.values import non_anticipating_return
from tests.helpers import read_json
from tests.mean_field.helpers import at, tilted

REFERENCE = read_json(Path(__file__).with_name("reference.json"))


def path_of(game, noise):
    if game.name != "Macroeconomy":
        return game.noise_path(**noise)
    times = np.arange(1, game.horizon + 1)
    return game.noise_path(noise["offset"] + noise["amp"] * np.sin(noise["omega"] * times))


def statistics(game, case, aggregates):
    shares = np.asarray(aggregates.distribution, float)
    places = np.arange(game.num_states)
    found = {"t": aggregates.time, "z": aggregates.noise}
    if game.name == "Macroeconomy":
        places = game.wealth_grid.repeat(game.income_points)
        found |= aggregates.summary
    if game.name == "BeachBar":
        bar = case["noise"]["bar"]
        found["z"] = aggregates.noise["open"]
        found["mass_left_of_bar"] = shares[:, :bar].sum(1)
        found["mass_next_to_bar"] = shares[:, bar - 1] + shares[:, bar + 1]
    mean = shares @ places
    return found | {"mean": mean, "std": np.sqrt((shares * (places - mean[:, None]) ** 2).sum(1))}


@pytest.mark.parametrize("case", REFERENCE["common_noise"], ids=lambda case: case["id"])
def test_flows_returns_and_gradients_match_the_authors_code(case):
    game, expected = envs.make(case["game"]), case["expected"]
    assert game.gamma == case["gamma"]
    noise, (b, beta) = path_of(game, case["noise"]), case["policy"].values()

    def score(game, beta):
        return mean_field.evaluate(tilted(game, b, beta), game, noise=noise)

    scored = score(game, beta)
    found = statistics(game, case, at(scored.aggregates, 0, np.array(expected["t"])))
    found |= vars(scored)
    found["policy_return_undiscounted"] = score(game.replace(gamma=1), beta).policy_return
    found["d_return_d_beta"] = jax.grad(lambda beta: score(game, beta).policy_return)(beta)
    for name, value in expected.items():
        rtol = 1e-3 if name == "d_return_d_beta" else 1e-4
        np.testing.assert_allclose(np.float64(found[name]), value, rtol, 1e-5, err_msg=name)


@pytest.mark.parametrize("method", ["fictitious_play", "online_mirror_descent"])
@pytest.mark.parametrize("case", REFERENCE["classic"], ids=lambda case: case["game"])
def test_the_tabular_solvers_match_mfglib_in_float64(case, method):
    name = case["game"].title().replace("_", "").replace("Beach", "ClassicBeach")
    game = envs.make(name)
    assert game.horizon == case["params"]["T"] + 1
    solver = mean_field.FictitiousPlay()
    if method == "online_mirror_descent":
        solver = mean_field.OnlineMirrorDescent(learning_rate=case["omd_step"])

    def step(state, iteration):
        score = solver.evaluate(None, game, state)["eval/exploitability"]
        return solver.step(None, game, state, iteration)[0], score

    with jax.enable_x64():
        _, scores = jax.lax.scan(step, solver.init(None, game), np.arange(31))
    np.testing.assert_allclose(np.asarray(scores)[case["iterations"]], case[method], rtol=1e-8)


def test_the_beach_bars_optima_and_its_floor():
    game, expected = envs.make("BeachBar"), REFERENCE["beach_bar_optimum"]
    with jax.enable_x64():
        uniform, paths = tilted(game, 0, 0), evaluation_paths(game, 1)
        clairvoyant = float(mean_field.evaluate(uniform, game).best_response_return)
        policy = PopulationTable(probabilities=uniform)
        flows = jax.vmap(lambda noise: exact_flow(policy, game, noise))(paths.noise)
        honest = float(non_anticipating_return(game, flows, paths.weights))
    assert len(paths.weights) == 102
    np.testing.assert_allclose(
        [clairvoyant, honest, clairvoyant - honest], list(expected.values()), rtol=1e-8
    )
