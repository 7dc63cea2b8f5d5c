"""The protocol that the runner asks of every algorithm."""

import abc
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax

from jaxrl.core.config import Config
from jaxrl.core.evidence import Evidence, NoSignal
from jaxrl.core.family import EvalRequest, Scores, family_of
from jaxrl.core.metrics import Metrics
from jaxrl.core.policy import Policy
from jaxrl.core.record import type_name


class Algorithm(Config, abc.ABC):
    """Hyperparameters with pure methods. It knows nothing of files, devices or other seeds."""

    name: ClassVar[str]
    score_metric: ClassVar[str] = "eval/return"
    """The metric that progress bars and reports lead with."""
    minimizes_score: ClassVar[bool] = False
    score_options: ClassVar[tuple[str, ...]] = ()
    """Those that say what the score means. Runs that differ in one are of different tasks."""
    data_family: ClassVar[str | None] = None
    """The family whose problem `--data` makes for your own algorithm. By default it is `text`."""
    differentiates_problem: ClassVar[bool] = False
    """Whether it needs the simulator's gradients."""
    derived_options: ClassVar[tuple[str, ...]] = ()
    """Those that it works out itself if they are None. A continued run keeps what it recorded."""
    placement_options: ClassVar[tuple[str, ...]] = ()
    """Those that only say which devices hold its arrays. A continued run may change them."""
    starts_afresh: ClassVar[tuple[str, ...]] = ()
    """The entries of its state that `init_from` leaves alone. A record in it may list its own."""
    signal_metrics: ClassVar[tuple[str, ...]] = ()
    """The means among the metrics of `step` that `no_signal` reads."""

    @property
    def label(self) -> str:
        """The name in files and reports, which may tell of plug-ins too."""
        return self.name

    def describe_score(self) -> dict[str, Any]:
        """The entries of `config.json` by which a run is judged without the user's code."""
        base = next(x for x in type(self).__mro__ if type_name(x).startswith("jaxrl."))
        return {
            "score_metric": self.score_metric,
            "minimizes_score": self.minimizes_score,
            "score_options": self.score_options,
            "algorithm_base": type_name(base),
        }

    @abc.abstractmethod
    def check(self, problem: Any) -> None:
        """Raises `ConfigError` if these options cannot train on this problem. It is quick."""

    @property
    def policy_keys(self) -> tuple[str, ...] | None:
        """The entries that the user chose for the policy, which may then be privileged ones."""
        return getattr(self, "actor_keys", None)

    def pinned(self) -> Self:
        """The same options, with any that name outside files tied to what those hold now."""
        return self

    def sources(self) -> list[dict[str, Any]]:
        """What the options that name outside files lead to now. See `runner/plan/sources.py`."""
        return []

    def following(
        self, recorded: Sequence[Mapping[str, Any]]
    ) -> contextlib.AbstractContextManager[None]:
        """Within it, a name on the hub means the commit that a stored run's `sources` recorded."""
        return contextlib.nullcontext()

    def is_compiled(self, problem: Any) -> bool:
        """If not, the runner calls `step` from Python, for one run at a time.

        It must still be possible to trace `init` and `step`, to find their shapes.
        """
        return True

    def describe_plan(self, problem: Any) -> str | None:
        """A line for the start of training, if it sizes its own passes."""
        return None

    def shardings(self, state: Any) -> Any:
        """Where each array lives, if the state of a run that is not compiled spans devices."""
        return None

    @property
    def spans_processes(self) -> bool:
        """Whether those devices are several processes', which then all take every step together."""
        return False

    @property
    def steps_per_iteration(self) -> int:
        """The environment steps that one call of `step` takes, if the options alone decide that."""
        raise NotImplementedError(f"The steps of {self.name} depend on the problem: see steps_on.")

    def steps_on(self, problem: Any) -> int:
        """The environment steps that one call of `step` takes on a problem."""
        return self.steps_per_iteration

    def evaluation_cost(self, problem: Any) -> float:
        """The iterations that take as many steps in sequence as `evaluate` does, or 0 if unknown.

        On an accelerator it decides how often runs are evaluated by default. This counts one
        episode, against an option `unroll_length`.
        """
        steps = getattr(self, "unroll_length", 0)
        return getattr(problem, "episode_length", 0) / steps if steps else 0

    @property
    def logging_points(self) -> int:
        """How often a run logs after its start, without `eval_every`."""
        return 20

    @property
    def warmup_iterations(self) -> int:
        """The iterations that only collect. Updates start at the end of the last of them."""
        return 0

    def budget_warning(self, iterations: int) -> str | None:
        """What will not happen within so few iterations, if anything."""
        if iterations >= self.warmup_iterations:
            return None
        return "The budget ends before warmup_steps, so nothing will be learnt until it is raised."

    @abc.abstractmethod
    def init(self, key: jax.Array, problem: Any) -> Any:
        """The whole training state: a pytree of arrays."""

    @abc.abstractmethod
    def step(
        self, key: jax.Array, problem: Any, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        """One iteration. `iteration` counts from 0 and is unbatched, so `cond` on it is cheap."""

    @abc.abstractmethod
    def evaluate(self, key: jax.Array, problem: Any, state: Any) -> Metrics:
        """Scores the current policy. The names of the metrics start with `eval/`."""

    @abc.abstractmethod
    def policy(self, state: Any) -> Policy:
        """The current policy, with all that it needs to act and nothing else."""

    def for_fine_tuning(self) -> Self:
        """The options for a run that starts from trained weights. It may also refuse that."""
        return self

    def check_start(self, problem: Any, policy: Any, options: Mapping[str, Any]) -> None:
        """Refuses weights of the right shapes that would mean something else in this run.

        `options` are the source's, by dotted name. They are empty if only its policy is taken.
        """

    def with_policy(self, state: Any, policy: Any) -> Any:
        """Completes a fresh state that has been given the arrays which it shares with a policy."""
        return state

    @classmethod
    def plan_eval(cls, request: EvalRequest) -> int:
        """The episodes that `jaxrl eval` takes by default. Refuses a run that it cannot score."""
        return request.episodes

    @classmethod
    def score_saved(cls, policy: Any, problem: Any, request: EvalRequest) -> Scores:
        """Scores a saved policy for `jaxrl eval`. By default the problem's family does."""
        return family_of(problem).score(policy, problem, request)

    def release(self, problem: Any) -> None:
        """Stops any work that `step` left running. Only a run that is not compiled calls it."""

    def samples(self, problem: Any, snapshots: Mapping[str, Any]) -> list[dict[str, Any]]:
        """What to log of an evaluation's snapshots for people to read, as JSON data."""
        return []

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        """What a run's logged metrics show to be wrong with its options, by option."""
        return {}

    def no_signal(self, problem: Any, evidence: Evidence) -> NoSignal | None:
        """Why a run has nothing to learn from, if so. It is asked after 1, 2, 4, ... iterations."""
        return None

    def failure(self, logged: Mapping[str, float]) -> str | None:
        """Why a run with these final metrics is no result, if it is none."""
        return None
