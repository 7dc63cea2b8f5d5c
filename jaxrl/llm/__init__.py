"""Language models: a decoder, its checkpoints, sampling and training."""

from jaxrl.llm.architecture import Architecture, RotaryScaling
from jaxrl.llm.checkpoint import load_model, save_model
from jaxrl.llm.decoder import Decoder
from jaxrl.llm.diffusion.agrpo import AGRPO, DiffuGRPO
from jaxrl.llm.diffusion.denoising import Denoising
from jaxrl.llm.diffusion.sampler import Unmasking
from jaxrl.llm.environment import TextEnvironment, Turn
from jaxrl.llm.generation import generate, pad_left
from jaxrl.llm.methods.agreement.drift import best_of_n_agreement, diagnose_drift
from jaxrl.llm.methods.agreement.penalty import AgreementPenalty
from jaxrl.llm.methods.agreement.reward_model import RewardModel
from jaxrl.llm.methods.bcr import Packing, PackReward
from jaxrl.llm.methods.copro.projection import ProjectedWeights, WeightedLikelihoodLoss
from jaxrl.llm.methods.copro.reward import VectorReward
from jaxrl.llm.methods.dco.consistency import measure_consistency
from jaxrl.llm.methods.dco.trainer import DCO
from jaxrl.llm.methods.dopr import DoPR
from jaxrl.llm.methods.gas.board import Budgets
from jaxrl.llm.methods.gas.curriculum import Curriculum
from jaxrl.llm.methods.gas.scheduler import Asynchronous
from jaxrl.llm.methods.pmd import PartitionAdvantage, PMDLoss
from jaxrl.llm.methods.sampo import GroupFilter, SequenceClippedLoss, StepAdvantage
from jaxrl.llm.methods.self_rewarding.judge import SelfJudge
from jaxrl.llm.methods.self_rewarding.trainer import SelfRewarding
from jaxrl.llm.methods.tms import TMS
from jaxrl.llm.methods.tsrl.anchors import make_anchors
from jaxrl.llm.methods.tsrl.judges import ModelJudge
from jaxrl.llm.methods.tsrl.tournament import Tournament
from jaxrl.llm.methods.unlearning.base import GradientAscent
from jaxrl.llm.methods.unlearning.contexts import ContextGenerator
from jaxrl.llm.methods.unlearning.game import LeakAttack, Unlearning
from jaxrl.llm.methods.v0.allocation import Allocation
from jaxrl.llm.methods.v0.fitting import ValueFit
from jaxrl.llm.methods.v0.value_model import ValueModel, track_record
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
from jaxrl.llm.training.rollouts import Infilling, MultiTurn, Rollout
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import Scheduler
from jaxrl.llm.training.supervised import DPO, SFT

__all__ = [
    "AGRPO",
    "DCO",
    "DPO",
    "GRPO",
    "SFT",
    "TMS",
    "Advantage",
    "AgreementPenalty",
    "Allocation",
    "Architecture",
    "Asynchronous",
    "Budgets",
    "ClippedLoss",
    "Completions",
    "ContextGenerator",
    "Curriculum",
    "Decoder",
    "Denoising",
    "DiffuGRPO",
    "DoPR",
    "GradientAscent",
    "GroupAdvantage",
    "GroupFilter",
    "Infilling",
    "LanguagePolicy",
    "LeakAttack",
    "Loss",
    "ModelJudge",
    "MultiTurn",
    "PMDLoss",
    "PackReward",
    "Packing",
    "PartitionAdvantage",
    "ProjectedWeights",
    "PromptSampler",
    "Reward",
    "RewardModel",
    "Rollout",
    "RotaryScaling",
    "Rows",
    "Sampling",
    "Scheduler",
    "SelfJudge",
    "SelfRewarding",
    "SequenceClippedLoss",
    "StepAdvantage",
    "TextEnvironment",
    "TextTask",
    "Tokenizer",
    "Tournament",
    "Turn",
    "Unlearning",
    "Unmasking",
    "ValueFit",
    "ValueModel",
    "VectorReward",
    "WeightedLikelihoodLoss",
    "best_of_n_agreement",
    "diagnose_drift",
    "evaluate",
    "generate",
    "load_model",
    "load_tokenizer",
    "make_anchors",
    "measure_consistency",
    "pad_left",
    "sample",
    "save_model",
    "track_record",
]
