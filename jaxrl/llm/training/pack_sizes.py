"""The size of pack that wastes least on a dataset. Each size is another compiled program."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrl.core import hardware
from jaxrl.llm.cache import derived
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.token_trees import Layout, Packing, Size

_TRIAL_BATCHES = 24
_TRIAL_ROWS = 256
_STEP = 32
_SCORED_SHARES = (3 / 16, 5 / 16, 1 / 2, 3 / 4, 15 / 16, 1)
# A pass costs as much as so many more tokens, since it reads every weight.
_OVERHEAD = {"cpu": 64}
_OVERHEAD_ON_AN_ACCELERATOR = 1024
# Attention skips most of a longer pack.
_MOST_ATTENDED = 512


class BatchShape(NamedTuple):
    """What is known of all batches. Without a `length`, their rows are the dataset's targets."""

    prompts: int
    per_prompt: int
    length: int | None


@derived
def best_size(
    dataset: TokenizedDataset,
    architecture: Architecture,
    shape: BatchShape,
    packing: Packing,
    branches: bool,
) -> Size:
    """At most `packing.most`. The same data give the same size."""
    layouts = [Layout(rows, branches) for rows in _trial_batches(dataset, shape, packing.width)]
    overhead = _OVERHEAD.get(hardware.platform(), _OVERHEAD_ON_AN_ACCELERATOR)
    block = 3 * architecture.mlp_size + 3 * architecture.hidden_size
    head = architecture.vocab_size / (architecture.num_layers * block)

    def cost(size: Size) -> float:
        """In tokens of the blocks' products, to which attention and the output layer add."""
        tried = dataclasses.replace(packing, size=size)
        return sum(
            overhead + read * (1 + 4 * min(read, _MOST_ATTENDED) / block) + head * scored
            for layout in layouts
            for (read, scored), _ in layout.deal(tried)
        )

    most = packing.most
    step = max(_STEP, 1 << (most // 40).bit_length())
    lengths = [*range(step, most, step), most]
    sizes = [Size(n, max(round(n * share), 1)) for n in lengths for share in _SCORED_SHARES]
    units = [x for one in layouts for x, _ in one.units(packing.keeps_prompts, most)]
    typical = np.quantile(units or [Size(1, 1)], 0.95, axis=0)
    return min([x for x in sizes if (x >= typical).all()] or sizes[-1:], key=cost)


def _trial_batches(dataset: TokenizedDataset, shape: BatchShape, width: int) -> list[Rows]:
    prompts = min(shape.prompts, max(width * _TRIAL_ROWS // shape.per_prompt, 1))
    count = np.clip(_TRIAL_ROWS // (prompts * shape.per_prompt), 2, _TRIAL_BATCHES)
    # A large prime spreads the ids over a file that is sorted, with no generator to change.
    spread = np.arange(count * prompts) * 2_654_435_761
    batches = (spread % (dataset.train_size or dataset.held_out_size)).reshape(count, -1)
    if shape.length is None:
        return [dataset.targets(ids) for ids in batches]
    # Samples that share nothing. In every other batch they all reach the limit.
    rows = np.arange(prompts * shape.per_prompt)[:, None]
    found = []
    for index, ids in enumerate(batches):
        unused = (rows + index) * 2_654_435_761 % shape.length * (index % 2)
        tokens = np.where(np.arange(shape.length) < shape.length - unused, rows, -1)
        found.append(Rows.given(dataset.prompts(ids), tokens))
    return found
