"""What our own methods for language models are built from: `from jaxrl.extend import llm`.

A variant of `GRPO` replaces one of its six components. Any other method is a `LanguageTrainer`.
"""

# ruff: noqa: F401
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.text import encode_prompt, texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import MaskedSequence, Unmasking
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.pretrained import describe_source, open_pretrained
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.components import (
    REWARD_FAULTS,
    Advantage,
    Component,
    GRPOConfig,
    Loss,
    PromptSampler,
    Reward,
    Rollout,
    Scheduler,
    StepContext,
)
from jaxrl.llm.training.context import TrainingContext
from jaxrl.llm.training.dataset import TokenizedDataset, look_up
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.denoising import denoising_rows, view
from jaxrl.llm.training.diffusion import DiffusionTrainer
from jaxrl.llm.training.eager import map_keys, on_host, repeat_while, when
from jaxrl.llm.training.evaluation import score_completions, score_targets
from jaxrl.llm.training.grpo import GRPO, GroupAdvantage, Synchronous, TaskReward
from jaxrl.llm.training.losses import (
    ClippedLoss,
    LikelihoodLoss,
    PreferenceLoss,
    WeightedSum,
    divergence,
    surrogate,
)
from jaxrl.llm.training.prompt_samplers import Epochs, PromptHistory
from jaxrl.llm.training.rollouts import SingleTurn
from jaxrl.llm.training.rows import (
    Prompts,
    Rows,
    centered_rewards,
    group_sum,
    mean_of_all,
    reward_faults,
    token_mean,
    total_rewards,
    with_rewards,
)
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState, Totals, Trainable

__all__ = [name for name in dir() if not name.startswith("_")]
