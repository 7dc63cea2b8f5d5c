from .algorithm import Algorithm as Algorithm
from .config import (
    Config as Config,
    checked as checked,
    describe as describe,
    option as option,
    override as override,
    planned as planned,
)
from .environment import (
    Box as Box,
    Discrete as Discrete,
    Environment as Environment,
    TimeStep as TimeStep,
)
from .errors import (
    ConfigError as ConfigError,
    JaxrlError as JaxrlError,
    StorageError as StorageError,
    unknown_name as unknown_name,
)
from .metrics import Faults as Faults, Mean as Mean, Metrics as Metrics
from .policy import Decision as Decision, Policy as Policy
from .record import Record as Record, static as static
