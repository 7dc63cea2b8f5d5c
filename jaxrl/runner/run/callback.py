"""Calls the user's callback."""

import copy
import enum
import threading
from collections.abc import Sequence

from jaxrl.core import lockstep, warning_log
from jaxrl.runner.plan.monitoring import Callback
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.storage.progress import Row


class Verdict(enum.Enum):
    """What a callback of `train` returns, as `jaxrl.STOP`, to stop the run of its row."""

    STOP = "stop"


STOP = Verdict.STOP


class CallbackCaller:
    """It calls from one thread at a time, and holds an error back until training is saved."""

    def __init__(self, callback: Callback | None, stop_training: threading.Event) -> None:
        self._callback, self._stop_training = callback, stop_training
        self._lock, self._has_warned = threading.Lock(), False
        self.error: BaseException | None = None

    def runs_to_stop(self, rows: Sequence[Row], specs: Sequence[RunSpec]) -> set[int]:
        """Hands over the rows of one logging point. In lockstep, only the leader's is called."""
        own = self._answers(rows, specs) if lockstep.is_leader() else None
        return set(lockstep.from_leader(own))

    def _answers(self, rows: Sequence[Row], specs: Sequence[RunSpec]) -> list[int]:
        if self._callback is None:
            return []
        overrides = {spec.run: spec.overrides for spec in specs}
        copies = [row | {"overrides": copy.deepcopy(overrides[row["run"]])} for row in rows]
        with self._lock:
            answers = [self._call(self._callback, row) for row in copies]
        return [row["run"] for row, x in zip(rows, answers, strict=True) if x is STOP]

    def _call(self, callback: Callback, row: Row) -> object:
        where = f"run {row['run']} at step {row['step']:,}"
        try:
            answer = callback(row)
        except BaseException as error:  # `sys.exit` must not lose training either.
            if self.error is None:
                error.add_note(f"The callback raised this for {where}.")
                self.error = error
            self._stop_training.set()
            return None
        if isinstance(answer, bool) and not self._has_warned:
            self._has_warned = True
            warning_log.show(f"The callback returned {answer}. Only jaxrl.STOP stops a run.")
        return answer
