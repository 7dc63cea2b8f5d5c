from .generation.reply_file import generate_file as generate_file
from .generation.sampler import Completions as Completions, sample as sample
from .generation.text import generate as generate, pad_left as pad_left
from .generation.token_distribution import Sampling as Sampling
from .generation.unmasking import Unmasking as Unmasking
from .methods.agreement.drift import (
    best_of_n_agreement as best_of_n_agreement,
    diagnose_drift as diagnose_drift,
)
from .methods.agreement.penalty import AgreementPenalty as AgreementPenalty
from .methods.agreement.reward_model import RewardModel as RewardModel
from .methods.agrpo import AGRPO as AGRPO, DiffuGRPO as DiffuGRPO
from .methods.bcr import Packing as Packing, PackReward as PackReward
from .methods.copro.projection import (
    ProjectedWeights as ProjectedWeights,
    WeightedLikelihoodLoss as WeightedLikelihoodLoss,
)
from .methods.copro.reward import VectorReward as VectorReward
from .methods.dco.consistency import measure_consistency as measure_consistency
from .methods.dco.trainer import DCO as DCO
from .methods.dopr import DoPR as DoPR
from .methods.gas.curriculum import Curriculum as Curriculum
from .methods.gas.jobs import Budgets as Budgets
from .methods.gas.scheduler import Asynchronous as Asynchronous
from .methods.pmd import PartitionAdvantage as PartitionAdvantage, PMDLoss as PMDLoss
from .methods.sampo import (
    GroupFilter as GroupFilter,
    SequenceClippedLoss as SequenceClippedLoss,
    StepAdvantage as StepAdvantage,
)
from .methods.self_rewarding.judge import SelfJudge as SelfJudge
from .methods.self_rewarding.trainer import SelfRewarding as SelfRewarding
from .methods.tms import TMS as TMS
from .methods.tsrl.anchors import make_anchors as make_anchors
from .methods.tsrl.judges import ModelJudge as ModelJudge
from .methods.tsrl.tournament import Tournament as Tournament
from .methods.unlearning.base import GradientAscent as GradientAscent
from .methods.unlearning.contexts import ContextGenerator as ContextGenerator
from .methods.unlearning.game import LeakAttack as LeakAttack, Unlearning as Unlearning
from .methods.v0.allocation import Allocation as Allocation
from .methods.v0.fitting import ValueFit as ValueFit
from .methods.v0.value_model import ValueModel as ValueModel, track_record as track_record
from .models.adapters import load_adapters as load_adapters, save_adapters as save_adapters
from .models.architecture import Architecture as Architecture, RotaryScaling as RotaryScaling
from .models.checkpoint import load_model as load_model, save_model as save_model
from .models.decoder import Decoder as Decoder
from .models.tokenizer import Tokenizer as Tokenizer, load_tokenizer as load_tokenizer
from .pretraining.corpus import Corpus as Corpus
from .pretraining.trainer import Pretrain as Pretrain
from .tasks.answers import final_answer as final_answer, is_right as is_right
from .tasks.environment import (
    ChatEnvironment as ChatEnvironment,
    TextEnvironment as TextEnvironment,
    Turn as Turn,
)
from .tasks.task import TextTask as TextTask
from .training.components import (
    Advantage as Advantage,
    Loss as Loss,
    PromptSampler as PromptSampler,
    Reward as Reward,
    Rollout as Rollout,
    Scheduler as Scheduler,
)
from .training.diffusion import Denoising as Denoising
from .training.grpo import GRPO as GRPO, GroupAdvantage as GroupAdvantage
from .training.losses import ClippedLoss as ClippedLoss
from .training.model_scoring import score_model as score_model
from .training.policy import LanguagePolicy as LanguagePolicy
from .training.rollouts import Infilling as Infilling, MultiTurn as MultiTurn
from .training.rows import Rows as Rows
from .training.scoring import evaluate as evaluate
from .training.supervised import DPO as DPO, SFT as SFT
