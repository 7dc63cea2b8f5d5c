"""Mean-field games, scored by exploitability."""

from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core import ConfigError, Policy, checked
from jaxrl.core.family import EvalRequest, Family, Scores, SnapshotFigure
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.policies import PopulationPolicy
from jaxrl.mean_field.scoring import MAX_PATHS, evaluate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _score(policy: Policy, game: MeanFieldGame, request: EvalRequest) -> Scores:
    paths = checked("episodes", request.episodes, int, minimum=1, maximum=MAX_PATHS)
    scored = evaluate(policy, game, paths=paths, seed=request.seed)
    metrics = {name: float(x) for name, x in scored.metrics().items()}
    return Scores(metrics=metrics, heading="Exploitability of the final policies")


def _example_observation(policy: Policy, game: MeanFieldGame) -> dict[str, object]:
    if not isinstance(policy, PopulationPolicy):
        raise ConfigError(f"{game.name} is a mean-field game, and this policy is not one's.")
    size = getattr(policy, "observation_size", 0)
    return {"state": np.int32(0), "public": np.zeros(size, np.float32)}


def _draw(population: np.ndarray) -> "Figure":
    """A panel for each path of a [path, time, *state] array, summed over later state axes."""
    from matplotlib import colors, figure, ticker  # Late, because it takes seconds.

    shares = population.reshape(*population.shape[:3], -1).sum(-1)
    drawn = figure.Figure(figsize=(1 + 4 * len(shares), 2.8), layout="constrained")
    panels = drawn.subplots(1, len(shares), sharey=True, squeeze=False)[0]
    # Under a linear scale, one crowded state would hide all others.
    scale = colors.PowerNorm(0.5, vmin=0, vmax=shares.max())
    for axes, path, which in zip(panels, shares, ("first", "last"), strict=False):
        image = axes.imshow(path.T, origin="lower", aspect="auto", cmap="magma", norm=scale)
        axes.set_xlabel("time in the episode")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        if len(shares) > 1:
            axes.set_title(f"{which} noise path", fontsize="medium")
    panels[0].set_ylabel("state" if population.ndim == 3 else "first coordinate of the state")
    drawn.colorbar(image, label="share of agents")
    return drawn


FAMILY = Family(
    name="mean_field",
    score=_score,
    package="jaxrl.mean_field",
    tasks="jaxrl.envs.games.catalog",
    title="Mean-field games",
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
            draw=_draw,
        ),
    ),
)
