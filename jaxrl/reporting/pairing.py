"""Compares models on the same prompts, each with the first."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, unknown_name
from jaxrl.reporting.model_scores import ModelScores, ScoredPrompt
from jaxrl.reporting.paper_table import UNEQUAL, PaperTable
from jaxrl.reporting.prompt_statistics import Interval, mean_over_prompts

_MINUS = "\N{MINUS SIGN}"
_SHOWN_EACH_WAY, _MOST_CHARACTERS = 5, 2000


def paired_differences(first: ModelScores, second: ModelScores) -> dict[str, Interval]:
    """The second's scores less the first's, with 95% intervals over prompts.

    Raises `ConfigError` unless both have the same prompts and the same reward.
    """
    return _Pair(_Named(first.model["name"], first), _Named(second.model["name"], second)).means()


@dataclasses.dataclass(frozen=True)
class _Named:
    name: str
    scores: ModelScores


class _Pair:
    """The prompts of two models, matched by their content and not by their order."""

    def __init__(self, first: _Named, second: _Named) -> None:
        self.first, self.second = first, second
        a, b = first.scores, second.scores
        refusal = f"{first.name} and {second.name} cannot be paired, because"
        if mismatch := _other_prompts(first, second):
            raise ConfigError(f"{refusal} their prompts differ: {mismatch}")
        if changes := _changes(a.reward, b.reward):
            raise ConfigError(f"{refusal} their rewards differ: {changes}.")
        orders = [np.argsort([x.id for x in one.prompts], kind="stable") for one in (a, b)]
        self._places = orders[1][orders[0].argsort()]
        """Where the second has each of the first's prompts."""
        self.differences = {
            name: b.by_prompt[name][0][self._places] - scores
            for name, (scores, _) in a.by_prompt.items()
            if name in b.by_prompt
        }
        if not self.differences:
            raise ConfigError(f"{refusal} there is no score that both have for every prompt.")
        self.name = f"{second.name} {_MINUS} {first.name}"
        self.metric = next(iter(self.differences))
        # Another seed gives other draws of the same distribution.
        self.changed_settings = _changes(a.settings | {"seed": 0}, b.settings | {"seed": 0})

    def means(self) -> dict[str, Interval]:
        groups, found = [prompt.group for prompt in self.first.scores.prompts], {}
        for name, differences in self.differences.items():
            a, b = (one.scores.by_prompt[name][1] for one in (self.first, self.second))
            limits = (b[0] - a[1], b[1] - a[0]) if a and b else None
            found[name] = mean_over_prompts(differences, groups, limits)
        return found

    def counts(self) -> str:
        signs = collections.Counter(np.sign(self.differences[self.metric].round(9)))
        return (
            f"The {self.metric} of {self.second.name} is higher than that of {self.first.name} on "
            f"{signs[1]:,} examples, lower on {signs[-1]:,} and equal on {signs[0]:,}."
        )

    def examples(self, sign: int) -> list[tuple[ScoredPrompt, ScoredPrompt]]:
        """Those on which the second is higher (1) or lower (-1), spread evenly over them all."""
        places = np.flatnonzero(np.sign(self.differences[self.metric].round(9)) == sign)
        count = min(len(places), _SHOWN_EACH_WAY)
        chosen = (places[k * len(places) // count] for k in range(count))
        a, b = self.first.scores.prompts, self.second.scores.prompts
        return [(a[place], b[self._places[place]]) for place in chosen]


class PairedReport:
    """The table and the page of `jaxrl report` on scores."""

    def __init__(
        self, models: Mapping[str, ModelScores], labels: Mapping[Any, str], order: Sequence[str]
    ) -> None:
        labels = {str(name): label for name, label in labels.items()}
        names = {name: labels.get(name, name) for name in models}
        for name in (x for x in labels if x not in names):
            raise unknown_name("model", name, names)
        if len(set(names.values())) < len(names):
            raise ConfigError("Two models have the same label. Give each its own.")
        known = names | {label: label for label in names.values()}
        for name in (x for x in order if x not in known):
            raise unknown_name("model", name, known)
        labelled = {names[name]: scores for name, scores in models.items()}
        ordered = dict.fromkeys([*(known[name] for name in order), *labelled])
        self._models = [_Named(name, labelled[name]) for name in ordered]
        if not self._models[0].scores.by_prompt:
            raise ConfigError(f"{self._models[0].name} has no scores of replies to report on.")
        self._pairs = [_Pair(self._models[0], other) for other in self._models[1:]]

    def warnings(self) -> list[str]:
        """The settings that differ within a pair."""
        return [
            f"{UNEQUAL} {x.first.name} and {x.second.name} were sampled with different settings: "
            f"{x.changed_settings}."
            for x in self._pairs
            if x.changed_settings
        ]

    def table(self) -> PaperTable:
        """A row for each model, and then one for each difference."""
        own = [(model.name, model.scores.estimates()) for model in self._models]
        metrics = list(dict.fromkeys(name for _, estimates in own for name in estimates))
        texts = [(name, {k: x.text() for k, x in found.items()}) for name, found in own]
        for pair in self._pairs:
            cells = {name: x.text(signed=True) for name, x in pair.means().items()}
            texts.append((pair.name + f" {UNEQUAL}" * bool(pair.changed_settings), cells))
        rows = [
            (name, [cells[x].replace("-", _MINUS) if x in cells else None for x in metrics])
            for name, cells in texts
        ]
        return PaperTable(headings=["Model", *metrics], rows=rows, notes=list(self._notes()))

    def page(self) -> str:
        """Self-contained HTML."""
        from jaxrl.reporting import elements  # Late, because it imports Matplotlib.

        table = self.table()
        rows = ([escape(str(x or "")) for x in (name, *cells)] for name, cells in table.rows)
        parts = [elements.HEAD, "<h1>Scores on the same prompts</h1>"]
        parts += [elements.table(table.headings, rows, "scores"), *map(elements.note, table.notes)]
        for pair in self._pairs:
            columns = ["Prompt", "Answers", pair.first.name, pair.second.name]
            for sign, word in ((1, "higher"), (-1, "lower")):
                if shown := [_example(a, b, pair.metric, sign) for a, b in pair.examples(sign)]:
                    title = f"Some prompts on which {pair.second.name} scores {word}"
                    parts += [
                        f"<h2>{escape(title)}</h2>",
                        elements.table(columns, shown, "samples"),
                    ]
        parts.append("<h2>What was scored</h2>")
        for model in self._models:
            sections = {
                x: getattr(model.scores, x) for x in ("model", "task", "reward", "settings")
            }
            rows = (
                [escape(f"{section}.{name}"), escape(str(value))]
                for section, entries in sections.items()
                for name, value in entries.items()
            )
            parts.append(elements.details(model.name, elements.table(["Name", "Value"], rows, "")))
        return "\n".join([*parts, "</body></html>\n"])

    def _notes(self) -> Iterator[str]:
        yield (
            f"Each cell is a mean over {self._models[0].scores.extent()}, with its 95% interval "
            "over prompts. The intervals do not cover how models vary between training seeds."
        )
        if self._pairs:
            yield "A difference is paired: it is the mean of each prompt's own difference."
        yield from (pair.counts() for pair in self._pairs)
        yield from self.warnings()
        names = collections.defaultdict(list)
        for model in self._models:
            for note in model.scores.notes():
                names[note].append(model.name)
        yield from (f"Of {' and '.join(own)}: {note}" for note, own in names.items())


def _other_prompts(first: _Named, second: _Named) -> str | None:
    a, b = (collections.Counter(x.id for x in one.scores.prompts) for one in (first, second))
    if a == b:
        return None
    owner, other, extra = (first, second, a - b) if a - b else (second, first, b - a)
    prompt = next(x for x in owner.scores.prompts if x.id in extra)
    fault = "which the other lacks"
    if any(x.prompt == prompt.prompt and x.id != prompt.id for x in other.scores.prompts):
        fault = "for which the other has other answers or fields"
    return (
        f"they are {first.scores.extent()} and {second.scores.extent()}, with {(a & b).total():,} "
        f"in common. {owner.name} has {prompt.origin}, {fault}."
    )


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    names = (name for name in {**first, **second} if first.get(name) != second.get(name))
    return "; ".join(f"{x} is {first.get(x)!r:.200} and {second.get(x)!r:.200}" for x in names)


def _example(first: ScoredPrompt, second: ScoredPrompt, metric: str, sign: int) -> list[str]:
    """Of several samples it shows the higher model's best, and the lower one's worst."""
    cells = [_as_text(first.prompt), "\n".join(first.answers)]
    for one, direction in ((first, -sign), (second, sign)):
        scores = np.array(one.scores.get(metric, one.scores["reward"]), float)
        reply = one.replies[(direction * scores).argmax()] if one.replies else "(skipped)"
        cells.append(f"[{metric} {scores.mean():.3g}] {reply}")
    return [escape(_shortened(cell)) for cell in cells]


def _as_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{x.get('role')}: {x.get('content') or ''}" for x in prompt)


def _shortened(text: str) -> str:
    """It keeps the end, where the answer is."""
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
