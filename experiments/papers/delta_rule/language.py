"""Language models that differ only in their rule, pretrained on the same text."""

import math

from matplotlib.axes import Axes

import jaxrl
from jaxrl import llm
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import OWN_TEXT, Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.delta_rule import pairs
from jaxrl.experiments.papers.pretrain import recipe
from jaxrl.kernels.delta.layers import Rule
from jaxrl.reporting.figures import style_step_axis

_MANUAL, _LOSS, _BITS = "PythonManual", "eval/loss", "eval/bits_per_byte"
_SMALL = llm.Pretrain.usual_architecture.replace(
    hidden_size=64, mlp_size=192, num_heads=4, output_gate=False
)
_RATE = 5e-3


def conditions(scale: str) -> list[Condition]:
    """The paper trains each of its models once, at the same widths."""
    rules = pairs.RULES[:2] if scale == "smoke" else pairs.RULES
    if scale == "paper":
        large = {rule.upper(): recipe.paper_recipe(rule) for rule in rules}
        return compare(OWN_TEXT, large, recipe.TOKENS, 1)
    iterations, seeds, evaluations = (2, 2, 1) if scale == "smoke" else (300, 5, 5)
    small = {rule.upper(): _small(rule) for rule in rules}
    if scale == "smoke":
        small = {name: x.replace(batch_size=2, eval_bytes=500) for name, x in small.items()}
    steps = iterations * small["DN"].steps_per_iteration
    return compare(_MANUAL, small, steps, seeds, evaluations=evaluations)


def _small(rule: Rule) -> llm.Pretrain:
    def count(rule: Rule, size: int) -> int:
        return _SMALL.replace(mixer=rule, mlp_size=size).num_parameters

    size = pairs.matched_mlp_size(rule, _SMALL.mlp_size, count)
    architecture = _SMALL.replace(mixer=rule, mlp_size=size)
    return llm.Pretrain(architecture=architecture, batch_size=16, learning_rate=_RATE)


def measure(options: Options) -> list[Described]:
    """Trains the conditions, and adds the weights of each to its description."""
    listed = conditions(options.scale)
    if options.data:
        listed = [
            one.replace(
                algorithm=one.algorithm.replace(tokenizer=options.tokenizer),
                task_options={"path": options.data},
            )
            for one in listed
        ]
    return [_describe(*pair) for pair in train(listed, options)]


def _describe(condition: Condition, result: jaxrl.Result) -> Described:
    stored = dict(result.config["algorithm"]["architecture"])  # With the tokenizer's vocabulary.
    del stored["type"]
    weights = llm.Architecture(**stored).num_parameters
    return describe(condition, result, _LOSS, finals=[_BITS]) | {"weights": weights}


def table(described: list[Described]) -> str:
    """The final perplexities, with a heading."""
    first = described[0]
    perplexities = {
        one["label"].lower(): [math.exp(x) for x in scores.final_values(one, _LOSS)]
        for one in described
    }
    rows = (
        {
            "Rule": cells.label(one),
            "Weights": f"{one['weights']:,}",
            "Bits a byte": cells.final(one, _BITS),
            "Perplexity": cells.estimate(perplexities[rule]),
            "Change": pairs.change(rule, perplexities),
        }
        for rule, one in zip(perplexities, described, strict=True)
    )
    count = len(first["seeds"])
    heading = f"**{first['task']}**, {first['steps']:,} tokens, {count} seed{'s' * (count > 1)}"
    return f"{heading}\n\n{table_of(rows)}"


def draw(axes: Axes, described: list[Described]) -> None:
    """The held-out loss, without the untrained models', which would flatten the rest."""
    curves = {cells.label(x): dict([*scores.mean_curve(x).items()][1:]) for x in described}
    style_step_axis(axes)
    panels.draw_curves(axes, curves)
    axes.set(title=described[0]["task"], xlabel="tokens", ylabel="held-out loss, nats a token")
