"""Asks an algorithm whether its runs have anything to learn from.

That happens after 1, 2, 4, ... iterations. So the answer depends neither on the period of logging
nor on where a run was resumed, and a rare signal gets ever longer to show itself.
"""

from jaxrl.core.evidence import Evidence
from jaxrl.core.metrics import Mean, Tallies, to_numbers
from jaxrl.runner.compile.program import COVERED, select_run
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.storage.progress import SIGNAL_TOPIC


def next_check(trainer: BatchTrainer) -> int | None:
    """Its iteration, if the algorithm has such checks."""
    return 1 << trainer.progress.iteration.bit_length() if trainer.run_state.evidence else None


def runs_to_stop(trainer: BatchTrainer, is_last: bool, is_allowed: bool) -> dict[int, str]:
    """Each with its reason. Runs that lack a signal but go on get a warning instead."""
    iteration = trainer.progress.iteration
    is_due = iteration.bit_count() == 1
    if not (trainer.run_state.evidence and (is_due or is_last)):
        return {}
    stats, reasons = trainer.take_evidence(forgets=is_due), {}
    for index, spec in trainer.alive():
        if stats.diverged_at[index]:
            continue
        tallies = select_run(stats.evidence, index)
        whole = _covering(tallies["whole"], iteration)
        recent = _covering(tallies["recent"], iteration - iteration // 2) if is_due else {}
        evidence = Evidence(
            iterations=iteration,
            whole=to_numbers(whole),
            counts={name: float(x.weight) for name, x in whole.items() if isinstance(x, Mean)},
            recent=to_numbers(recent),
        )
        found = spec.algorithm.no_signal(spec.problem.problem, evidence)
        trainer.progress.warnings.get(str(spec.run), {}).pop(SIGNAL_TOPIC, None)  # It is stale.
        if found and found.is_certain and found.may_stop and is_due and not is_allowed:
            reasons[spec.run] = found.reason
        elif found and (found.is_certain or is_last):
            trainer.warn(spec, {SIGNAL_TOPIC: f"It may have nothing to learn from. {found.reason}"})
    return reasons


def _covering(tallies: Tallies, iterations: int) -> Tallies:
    """Nothing, unless they cover so many iterations, as those of an older checkpoint do not."""
    covered = tallies.pop(COVERED)
    return tallies if isinstance(covered, Mean) and covered.weight == iterations else {}
