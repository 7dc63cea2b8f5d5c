"""Shows how a population evolves under a policy. Matplotlib is imported late: it takes seconds."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import checked
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.noise import choose_paths
from jaxrl.mean_field.scoring import evaluate
from jaxrl.mean_field.validation import check_interface

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES_OF_A_FRAME = 4


class PopulationStep(NamedTuple):
    """What `jaxrl.play` needs of a step. The return is that of the whole episode."""

    env_state: tuple[np.ndarray, int]
    length: int
    total_reward: float


def plot_population(
    policy: Any, game: MeanFieldGame, *, noise: Any = None, seed: int = 0
) -> "Figure":
    """A Matplotlib figure of the agents' shares by time and state, which a notebook shows inline.

    Args:
      policy: A trained policy, or probabilities by [time, state, action] or by [state, action].
      game: For example `jaxrl.envs.make("LinearQuadratic")`.
      noise: One path of the common noise. By default, the first and the last that `evaluate` uses.
      seed: Seeds the draw of those, if the game has too many to use all.
    """
    shares = np.asarray(evaluate(policy, game, noise=noise, seed=seed).aggregates.distribution)
    first_and_last = shares[:: max(len(shares) - 1, 1)]
    return draw_population(first_and_last.reshape(-1, game.horizon + 1, *game.state_shape))


def draw_population(population: np.ndarray) -> "Figure":
    """A panel for each path of a [path, time, *state] array, summed over later state axes."""
    from matplotlib import colors, ticker

    from jaxrl.reporting.figures import InlineFigure

    shares = population.reshape(*population.shape[:3], -1).sum(-1)
    drawn = InlineFigure(figsize=(1 + 4 * len(shares), 2.8), layout="constrained")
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
    panels[0].set_ylabel(_state_label(population.shape[2:]))
    drawn.colorbar(image, label="share of agents")
    return drawn


def unfold_population(
    policy: Any, game: MeanFieldGame, *, seed: int, deterministic: bool
) -> Iterator[PopulationStep]:
    """On one drawn path of the noise. Agents always follow the policy's probabilities."""
    check_interface(game)
    key = jax.random.key(checked("seed", seed, int, minimum=0, maximum=MAX_SEED))
    noise = jax.tree.map(lambda x: x[0], choose_paths(key, game, 1, enumerate_up_to=1).noise)
    scored = evaluate(policy, game, noise=noise)
    shares = np.asarray(scored.aggregates.distribution)
    shares = shares.reshape(game.horizon + 1, game.state_shape[0], -1).sum(-1)
    for time in range(len(shares)):
        yield PopulationStep((shares, time), time, float(scored.policy_return))


def render_population(game: MeanFieldGame, state: tuple[np.ndarray, int], size: int) -> np.ndarray:
    """A histogram of the agents at one time, on the scale of the whole episode."""
    from matplotlib import figure, ticker
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    shares, time = state
    frame = figure.Figure(figsize=(_INCHES_OF_A_FRAME,) * 2, dpi=size / _INCHES_OF_A_FRAME)
    axes = frame.add_axes((0.19, 0.13, 0.77, 0.78))
    edges = np.arange(shares.shape[1] + 1) - 0.5
    axes.stairs(shares[time], edges, fill=True, color="#0072b2")
    axes.set(xlim=edges[[0, -1]], ylim=(0, 1.05 * shares.max()))
    if size < 64:  # FreeType refuses letters of less than a pixel.
        axes.set_axis_off()
    else:
        axes.set(xlabel=_state_label(game.state_shape), ylabel="share of agents")
        axes.set_title(f"time {time} of {game.horizon}")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    (canvas := FigureCanvasAgg(frame)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _state_label(state_shape: tuple[int, ...]) -> str:
    return "state" if len(state_shape) == 1 else "first coordinate of the state"
