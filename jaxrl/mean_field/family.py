"""Mean-field games, scored by exploitability."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, Policy, checked
from jaxrl.core.family import EvalRequest, Family, Scores, SnapshotFigure
from jaxrl.core.problem import variant
from jaxrl.mean_field import noise, pictures
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.policies import PopulationPolicy
from jaxrl.mean_field.scoring import MAX_PATHS, evaluate


def _score(policy: Policy, game: MeanFieldGame, request: EvalRequest) -> Scores:
    paths = checked("episodes", request.episodes, int, minimum=1, maximum=MAX_PATHS)
    scored = evaluate(policy, game, paths=paths, seed=request.seed)
    metrics = {name: float(x) for name, x in scored.metrics().items()}
    return Scores(metrics=metrics, heading="Exploitability of the final policies")


def _unseen(game: MeanFieldGame, options: Mapping[str, Any]) -> MeanFieldGame:
    """A score over all paths is exact, so choosing by it flatters nothing."""
    listed = noise.listed_paths(game)
    is_exact = listed is not None and len(listed.weights) <= noise.MAX_ENUMERATED
    return game if is_exact else variant(game, _draws_other_paths=True)


def _example_observation(policy: Policy, game: MeanFieldGame) -> dict[str, object]:
    if not isinstance(policy, PopulationPolicy):
        raise ConfigError(f"{game.name} is a mean-field game, and this policy is not one's.")
    size = getattr(policy, "observation_size", 0)
    return {"state": np.int32(0), "public": np.zeros(size, np.float32)}


FAMILY = Family(
    name="mean_field",
    score=_score,
    package="jaxrl.mean_field",
    tasks="jaxrl.envs.games.catalog",
    title="Mean-field games",
    episode=pictures.unfold_population,
    render=pictures.render_population,
    step_seconds=0.25,
    unseen=_unseen,
    example_observation=_example_observation,
    # Some methods count steps of the population, and others those of one agent.
    x_axis="iteration",
    x_label="iterations",
    log_scale=("eval/exploitability",),
    figures=(
        SnapshotFigure(
            snapshot="eval/population",
            title="The population over time",
            description="Shares by time and state",
            draw=pictures.draw_population,
        ),
    ),
)
