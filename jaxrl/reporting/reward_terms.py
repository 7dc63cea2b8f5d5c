"""What a return is made of: the terms of a task's reward, stacked."""

import dataclasses
import math
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxrl.reporting.figures import InlineFigure, add_legend, new_figure, shortened, style_step_axis
from jaxrl.reporting.groups import Group

# The strong colours go to the largest terms. Grey is kept for the sum of those that get none.
_PALETTE = [to_hex(matplotlib.colormaps["tab20"](x)) for x in (*range(0, 20, 2), *range(1, 20, 2))]
_COLORS = [color for color in _PALETTE if len({color[1:3], color[3:5], color[5:]}) > 1]
_OF_THE_REST, _MOST_COLUMNS = "#c7c7c7", 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardTerms:
    """Those of some configurations of one task, which share colours and a scale.

    Attributes:
      phase: `eval` or `train`.
      colors: By the name of each term, the largest first.
    """

    phase: str
    colors: dict[str, str]
    groups: list[Group]

    @classmethod
    def of(
        cls, groups: Sequence[Group], phases: Sequence[str] = ("eval", "train")
    ) -> "RewardTerms | None":
        """Those of the first phase that logged any."""
        for phase in phases:
            sizes, prefix = dict[str, float](), f"{phase}/reward/"
            for row in (row for group in groups for seed in group.seeds for row in seed.rows):
                for metric in (x for x in row if x.startswith(prefix)):
                    name = metric.removeprefix(prefix)
                    sizes[name] = sizes.get(name, 0) + abs(row[metric] or 0)
            if sizes:
                names = sorted(sizes, key=lambda name: (-sizes[name], name))
                colors = dict.fromkeys(names, _OF_THE_REST) | dict(
                    zip(names, _COLORS, strict=False)
                )
                having = [x for x in groups if any(y.startswith(prefix) for y in x.metrics)]
                return cls(phase=phase, colors=colors, groups=having)
        return None

    def metric(self, name: str) -> str:
        """That of a term."""
        return f"{self.phase}/reward/{name}"

    def figures(self, size: tuple[float, float]) -> list[Figure]:
        """A bare one for each group."""
        figures, panels = zip(*(new_figure(size) for _ in self.groups), strict=True)
        self._draw(panels, self.groups)
        return list(figures)

    def labelled_figure(self, groups: Sequence[Group], size: tuple[float, float]) -> Figure:
        """With titles and a legend, and a panel of this size for each of these groups."""
        columns = min(len(groups), _MOST_COLUMNS)
        rows = math.ceil(len(groups) / columns)
        figure = InlineFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(groups))]
        self._draw(panels, groups)
        for axes, group in zip(panels, groups, strict=True):
            axes.set_title(
                shortened(f"{group.settings.task_name}: {group.label}"), parse_math=False
            )
        named = {x: color for x, color in self.colors.items() if color != _OF_THE_REST}
        keys = [(shortened(name), Patch(color=color)) for name, color in named.items()]
        if others := len(self.colors) - len(named):
            keys.append((f"{others} more", Patch(color=_OF_THE_REST)))
        add_legend(figure, *zip(*keys, ("return", Line2D([], [], color="black")), strict=True))
        return figure

    def _draw(self, panels: Sequence[Axes], groups: Sequence[Group]) -> None:
        for axes, group in zip(panels, groups, strict=True):
            self._stack(axes, group)
        limits = np.array([axes.get_ylim() for axes in panels])
        for axes in panels:
            axes.set_ylim(limits.min(), limits.max())

    def _stack(self, axes: Axes, group: Group) -> None:
        """Gains go above zero and costs below, and the return is a line."""
        against, logged = group.family.x_axis, group.metrics
        names = [name for name in self.colors if self.metric(name) in logged]
        curves = [group.curve(self.metric(name), against) for name in names]
        places = [place for place in curves[0] if all(place in curve for curve in curves)]
        values = np.array([[curve[place].value for place in places] for curve in curves])
        for part in (values.clip(min=0), values.clip(max=0)):
            for name, own, outer in zip(names, part, part.cumsum(0), strict=True):
                if own.any():
                    axes.fill_between(places, outer - own, outer, color=self.colors[name], lw=0)
        returns = group.curve(f"{self.phase}/return", against)
        axes.plot(list(returns), [x.value for x in returns.values()], color="black")
        axes.axhline(0, color="#555555", linewidth=0.6)
        style_step_axis(axes)
        axes.set(xlabel=group.family.x_label, ylabel="total in an episode")
