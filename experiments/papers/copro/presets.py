"""CoPro, for several objectives under constraints."""

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

_OPTIONS = {
    "reward": llm.VectorReward(),
    "advantage": llm.ProjectedWeights(),
    "loss": llm.WeightedLikelihoodLoss(),
    "group_size": 16,
    "num_epochs": 4,
}

copro = variant(grpo, Change(_OPTIONS))
