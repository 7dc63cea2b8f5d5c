"""Language models: a decoder, its checkpoints, sampling and training."""

from jaxrl.llm.architecture import Architecture, RotaryScaling
from jaxrl.llm.checkpoint import load_model, save_model
from jaxrl.llm.decoder import Decoder
from jaxrl.llm.generation import generate, pad_left
from jaxrl.llm.methods.dopr import DoPR
from jaxrl.llm.methods.pmd import PartitionAdvantage, PMDLoss
from jaxrl.llm.sampler import Completions, sample
from jaxrl.llm.task import TextTask
from jaxrl.llm.token_distribution import Sampling
from jaxrl.llm.tokenizer import Tokenizer, load_tokenizer
from jaxrl.llm.training.advantages import Advantage, GroupAdvantage
from jaxrl.llm.training.grpo import GRPO
from jaxrl.llm.training.losses import ClippedLoss, Loss
from jaxrl.llm.training.policy import LanguagePolicy, evaluate
from jaxrl.llm.training.prompt_samplers import PromptSampler
from jaxrl.llm.training.rewards import Reward
from jaxrl.llm.training.rollouts import Rollout
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import Scheduler
from jaxrl.llm.training.supervised import DPO, SFT

__all__ = [
    "DPO",
    "GRPO",
    "SFT",
    "Advantage",
    "Architecture",
    "ClippedLoss",
    "Completions",
    "Decoder",
    "DoPR",
    "GroupAdvantage",
    "LanguagePolicy",
    "Loss",
    "PMDLoss",
    "PartitionAdvantage",
    "PromptSampler",
    "Reward",
    "Rollout",
    "RotaryScaling",
    "Rows",
    "Sampling",
    "Scheduler",
    "TextTask",
    "Tokenizer",
    "evaluate",
    "generate",
    "load_model",
    "load_tokenizer",
    "pad_left",
    "sample",
    "save_model",
]
