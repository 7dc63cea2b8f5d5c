"""The report's pictures of a mean-field population through an episode."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def draw(population: np.ndarray) -> Figure:
    """A panel for each path of a [path, time, *state] array, summed over later state axes."""
    shares = population.reshape(*population.shape[:3], -1).sum(-1)
    figure = Figure(figsize=(1 + 4 * len(shares), 2.8), layout="constrained")
    panels = figure.subplots(1, len(shares), sharey=True, squeeze=False)[0]
    # Under a linear scale, one crowded state would hide all others.
    scale = PowerNorm(0.5, vmin=0, vmax=shares.max())
    for axes, path, which in zip(panels, shares, ("first", "last"), strict=False):
        image = axes.imshow(path.T, origin="lower", aspect="auto", cmap="magma", norm=scale)
        axes.set_xlabel("time in the episode")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
        if len(shares) > 1:
            axes.set_title(f"{which} noise path", fontsize="medium")
    panels[0].set_ylabel("state" if population.ndim == 3 else "first coordinate of the state")
    figure.colorbar(image, label="share of agents")
    return figure
