from . import (
    control as control,
    envs as envs,
    experiments as experiments,
    extend as extend,
    kernels as kernels,
    llm as llm,
    mean_field as mean_field,
    risk as risk,
    testing as testing,
)
from .control import (
    CAPS as CAPS,
    DBC as DBC,
    DQN as DQN,
    GRU as GRU,
    MFPO as MFPO,
    PAMD as PAMD,
    PAVE as PAVE,
    PPO as PPO,
    RFO as RFO,
    SAC as SAC,
    SHAC as SHAC,
    TD3 as TD3,
    ActionDecoder as ActionDecoder,
    DeltaMemory as DeltaMemory,
    GoRL as GoRL,
    MICo as MICo,
    PixelSAC as PixelSAC,
    RecurrentPPO as RecurrentPPO,
    SimSR as SimSR,
)
from .core.environment import (
    Box as Box,
    Discrete as Discrete,
    Environment as Environment,
    TimeStep as TimeStep,
)
from .core.errors import (
    ConfigError as ConfigError,
    DivergedError as DivergedError,
    JaxrlError as JaxrlError,
    NoSignalError as NoSignalError,
    StorageError as StorageError,
)
from .core.policy import Policy as Policy, load_policy as load_policy
from .llm import DPO as DPO, GRPO as GRPO, SFT as SFT
from .mean_field import RSPG as RSPG, SPG as SPG
from .nn.convolutions import ConvNet as ConvNet
from .nn.networks import MLP as MLP, LayerNormMLP as LayerNormMLP, Network as Network
from .reporting.exporting import export_policy as export_policy
from .reporting.model_scores import ModelScores as ModelScores, load_scores as load_scores
from .reporting.pairing import paired_differences as paired_differences
from .reporting.reports import report as report
from .reporting.video import play as play
from .risk import CVaRDQN as CVaRDQN, CVaRQ as CVaRQ
from .rl.evaluation import Evaluation as Evaluation, evaluate as evaluate
from .runner.plan.init_from import InitFrom as InitFrom
from .runner.result import Result as Result, load_result as load_result
from .runner.run.callback import STOP as STOP
from .runner.training import train as train
from .storage.progress import Run as Run

__version__: str
