"""Plans a sweep that starts from trained weights: they must fit, and be those it began with."""

import collections
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import Algorithm, Config, ConfigError, StorageError, describe, warning_log
from jaxrl.core.files import PathLike
from jaxrl.core.problem import as_stored
from jaxrl.nn.networks import Network
from jaxrl.rl.transfer import Hold, Transfer, layout, transfer_of
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.init_from import InitFrom, Origin, flattened, read_origins, run_directory
from jaxrl.runner.plan.sweep import RunSpec, Sweep
from jaxrl.storage import first_weights
from jaxrl.storage.first_weights import FirstWeights
from jaxrl.storage.paths import CONFIG_FILE

_SECTION = "init_from"
_CRITIC_WARMUP_SHARE = 0.1
_MOST_DIFFERENCES_SHOWN = 6
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmStart:
    """The first weights of a sweep's runs, by seed, and what `config.json` says of them."""

    record: dict[str, Any]
    weights: dict[int, FirstWeights]

    def keep(self, workdir: Path) -> None:
        """Copies them there, for the runs that start only in a later command."""
        for one in {x.sha256: x for x in self.weights.values()}.values():
            first_weights.keep(workdir, one)

    def of_seed(self, seed: int) -> FirstWeights:
        """Those of a run that has not started."""
        if seed not in self.weights:
            raise StorageError(
                f"The first weights of seed {seed} are missing from the folder "
                f"{first_weights.FOLDER}. Repeat the command with init_from, to copy them again."
            )
        return self.weights[seed]

    def hold(self, spec: RunSpec) -> Hold | None:
        """What keeps a run's policy while its critics catch up."""
        algorithm, steps = spec.algorithm, self.record["critic_warmup_steps"]
        if not steps or not (transfer := transfer_of(*spec.program_key)).has_critic(algorithm):
            return None
        iterations = math.ceil(steps / algorithm.steps_on(spec.problem.problem))
        # Updates start at the end of the warm-up's last iteration.
        return Hold(
            max(algorithm.warmup_iterations - 1, 0) + iterations, transfer.in_policy(algorithm)
        )


@dataclasses.dataclass(frozen=True)
class _Recorded(InitFrom):
    """The source that a stored run names. It is read only for what the run has no copy of."""

    record: Mapping[str, Any] = dataclasses.field(kw_only=True)


def recorded(config: Mapping[str, Any]) -> InitFrom | None:
    """The `init_from` that continues a stored run."""
    if not (record := config.get(_SECTION)):
        return None
    return _Recorded(
        record["source"] or first_weights.FOLDER,
        runs=record["runs"],
        critic_warmup_steps=record["critic_warmup_steps"] if record["warmup_was_given"] else None,
        record=record,
    )


def prepared(algorithm: Algorithm, init_from: Any) -> Algorithm:
    """With the options that suit trained weights, if it gets any."""
    return algorithm if init_from is None else algorithm.for_fine_tuning()


def planned(
    init_from: Any,
    sweep: Sweep,
    budget: Budget,
    workdir: PathLike | None,
    stored: Mapping[str, Any] | None,
) -> WarmStart | None:
    """Reads and checks the first weights. `stored` is the config of the run that it continues."""
    before = (stored or {}).get(_SECTION)
    if stored and (init_from is None) != (before is None):
        began = f"from {before['source'] or 'given weights'}" if before else "from scratch"
        raise ConfigError(
            f"{workdir} holds a run that began {began}. To continue it, "
            f"{'repeat its' if before else 'leave out'} init_from. Otherwise use another workdir."
        )
    if init_from is None:
        return None
    request = init_from if isinstance(init_from, InitFrom) else InitFrom(init_from)
    folder = None if workdir is None else Path(workdir).expanduser().resolve()
    if folder and (record := before or getattr(request, "record", None)):
        start = _continued(request, sweep, folder, record, has_started=bool(stored))
    else:
        _check_apart(request, folder)
        start = _begun(request, sweep)
    if not stored:
        start = _with_warmup(start, request.critic_warmup_steps, sweep, budget)
    elif request.critic_warmup_steps not in (None, steps := start.record["critic_warmup_steps"]):
        raise ConfigError(
            f"{workdir} holds a run with critic_warmup_steps={steps}. Repeat that to continue it, "
            "or use another workdir."
        )
    if start.record["shared"]:
        _logger.warning(
            "Several seeds started from the same weights, so intervals over seeds leave out the "
            "variance of the training that made those."
        )
    return start


def _begun(request: InitFrom, sweep: Sweep) -> WarmStart:
    origins = _read(request, sweep)
    weights = {seed: origin.weights for seed, origin in origins.items()}
    _check_fit(request.name, weights, sweep)
    record = {
        "source": request.path and str(request.path),
        "kind": "policy" if weights[sweep.seeds[0]].arrays is None else "run",
        "runs": request.runs,
    }
    return _warm_start(record, {seed: _entry(x) for seed, x in origins.items()}, weights)


def _with_warmup(start: WarmStart, given: int | None, sweep: Sweep, budget: Budget) -> WarmStart:
    """A sweep that begins, or begins again, fits the default to its own budget."""
    steps = given
    if steps or (steps is None and start.record["kind"] == "policy"):
        with_critics = [
            x for x in sweep.variants() if transfer_of(*x.program_key).has_critic(x.algorithm)
        ]
        if steps and not with_critics:
            raise ConfigError(
                f"{sweep.specs[0].algorithm.label} has no critic apart from its policy, so "
                "critic_warmup_steps would only stop it from learning."
            )
        steps = steps or min((_default_warmup(x, budget) for x in with_critics), default=0)
    warmup = {"critic_warmup_steps": steps or 0, "warmup_was_given": given is not None}
    start = dataclasses.replace(start, record=start.record | warmup)
    for spec in sweep.variants():
        total = budget.total_iterations(spec.algorithm.steps_on(spec.problem.problem))
        if steps and (hold := start.hold(spec)) and hold.iterations >= total:
            warning_log.show(
                "The budget ends within critic_warmup_steps, so no policy will change."
            )
    return start


def _continued(
    request: InitFrom, sweep: Sweep, workdir: Path, before: Mapping[str, Any], *, has_started: bool
) -> WarmStart:
    entries = {
        seed: before["seeds"][str(seed)] for seed in sweep.seeds if str(seed) in before["seeds"]
    }
    hashes = {entry["sha256"] for entry in entries.values()}
    copies = {sha256: first_weights.kept(workdir, sha256) for sha256 in hashes}
    weights = {seed: x for seed, entry in entries.items() if (x := copies[entry["sha256"]])}
    is_recorded, path = isinstance(request, _Recorded), request.path
    is_same_place = path is not None and str(path) == before["source"]
    is_gone = not (path and path.exists()) if is_same_place else is_recorded
    needs_source = len(entries if has_started else weights) < len(sweep.seeds)
    if needs_source and is_gone:
        raise StorageError(
            f"More seeds need the weights that {workdir} began from, and "
            f"{before['source'] or 'the object that held them'} is gone. Give them as init_from."
        )
    if needs_source or not (is_recorded or is_gone):
        _check_apart(request, workdir)
        if is_same_place and not needs_source and request.runs == before["runs"]:
            # The source may have gained seeds and configurations since.
            used = [entry["run"] for entry in entries.values() if entry["run"] is not None]
            request = InitFrom(request.source, runs=used or None)
        origins = _read(request, sweep)
        changed = [x for x in entries if origins[x].weights.sha256 != entries[x]["sha256"]]
        went_on = all((origins[x].steps or 0) > (entries[x]["steps"] or 0) for x in changed)
        if changed and (needs_source or not (is_same_place and went_on)):
            remedy = "Give only --workdir to continue it"
            raise ConfigError(
                f"Seed {changed[0]} of {workdir} began from other weights than {request.name} has "
                f"for it. {'Add seeds from those' if needs_source else remedy}, or use another "
                "workdir."
            )
        if changed:
            warning_log.show(f"{path} has been trained further. This run keeps its first weights.")
        else:
            entries = {seed: _entry(origin) for seed, origin in origins.items()} | entries
            weights = {seed: origin.weights for seed, origin in origins.items()}
    _check_fit(before["source"] or "its first weights", weights, sweep)
    return _warm_start(before, {seed: entries[seed] for seed in sweep.seeds}, weights)


def _warm_start(
    record: Mapping[str, Any], entries: Mapping[int, Any], weights: dict[int, FirstWeights]
) -> WarmStart:
    uses = collections.Counter(entry["sha256"] for entry in entries.values())
    own = {"shared": max(uses.values()) > 1, "seeds": {str(k): x for k, x in entries.items()}}
    return WarmStart(record={**record, **own}, weights=weights)


def _entry(origin: Origin) -> dict[str, Any]:
    return {"run": origin.run, "steps": origin.steps, "sha256": origin.weights.sha256}


def _read(request: InitFrom, sweep: Sweep) -> dict[int, Origin]:
    transfers = [transfer_of(*spec.program_key) for spec in sweep.variants()]
    return read_origins(request, sweep.seeds, transfers)


def _default_warmup(spec: RunSpec, budget: Budget) -> int:
    each = spec.algorithm.steps_on(spec.problem.problem)
    updating = budget.total_iterations(each) - spec.algorithm.warmup_iterations
    return max(int(_CRITIC_WARMUP_SHARE * updating), 0) * each


def _check_apart(request: InitFrom, workdir: Path | None) -> None:
    if workdir is None or (path := request.path) is None:
        return
    # A policy file may lie in a run directory, which must stay as it is too.
    folder = path.parent if path.is_file() else path
    owner = (
        run if ((run := run_directory(folder)) / CONFIG_FILE).exists() and run != folder else path
    )
    if workdir.is_relative_to(owner):
        raise ConfigError(
            f"The workdir must lie outside {owner}, which the run starts from. To train that run "
            "further, leave out init_from and raise its budget."
        )


def _check_fit(name: str, weights: Mapping[int, FirstWeights], sweep: Sweep) -> None:
    distinct = list({x.sha256: x for x in weights.values()}.values())
    for one in distinct:
        for part, x in one.taken.items():
            if np.asarray(x).dtype.kind == "f" and not np.isfinite(x).all():
                raise ConfigError(f"Cannot start from {name}: its {part} is not finite.")
    if not distinct:
        return
    first = distinct[0]  # All are of one configuration.
    for spec in sweep.variants():
        transfer = transfer_of(*spec.program_key)
        if faults := list(_differences(spec.algorithm, transfer, first)):
            raise ConfigError(_mismatch(name, spec.algorithm, transfer, first, faults))
        if first.arrays is None:
            transfer.in_policy(spec.algorithm)
    for spec in sweep.configurations:
        spec.algorithm.check_start(spec.problem.problem, first.policy, first.options)


def _differences(algorithm: Algorithm, transfer: Transfer, source: FirstWeights) -> Iterator[str]:
    """Options come first, since they say what to change."""
    own = {k: x for k, x in _network_options(algorithm).items() if k in source.options}
    yield from _unequal(source.options, own)
    yield from _policy_differences(transfer, source)
    if source.arrays is not None:
        shapes = (
            {name: f"{x.dtype}{list(x.shape)}" for name, x in arrays.items()}
            for arrays in (source.arrays, transfer.learned)
        )
        yield from _unequal(*shapes)


def _policy_differences(transfer: Transfer, source: FirstWeights) -> list[str]:
    theirs, own = layout(source.policy), layout(transfer.policy)
    if theirs["policy"] != own["policy"]:
        own = {"policy": own["policy"]}
    faults = _unequal(theirs, {name: x for name, x in own.items() if name in theirs})
    # Spaces and entries say more than the shapes that follow from them.
    return sorted(faults, key=lambda text: (".params" in text, "entries" not in text))


def _unequal(theirs: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    return [
        f"{_readable(name)}: {theirs.get(name, 'nothing')} there, and {x} here"
        for name, x in own.items()
        if name not in theirs or theirs[name] != x
    ]


def _readable(name: str) -> str:
    """A normaliser has the shapes of the observation."""
    return name.replace("normalizer.moments", "observation").replace("..", ".")


def _network_options(config: Config, prefix: str = "") -> dict[str, Any]:
    """Those of its networks but for floats, since an activation shows in no array."""
    if isinstance(config, Network):
        options = flattened(as_stored(describe(config)), prefix)
        return {name: x for name, x in options.items() if not isinstance(x, float)}
    nested = ((name, x) for name, x in vars(config).items() if isinstance(x, Config))
    return {
        k: x for name, one in nested for k, x in _network_options(one, f"{prefix}{name}.").items()
    }


def _mismatch(
    name: str, algorithm: Algorithm, transfer: Transfer, source: FirstWeights, faults: list[str]
) -> str:
    if (hidden := len(faults) - _MOST_DIFFERENCES_SHOWN) > 1:
        faults[_MOST_DIFFERENCES_SHOWN:] = [f"and {hidden} more"]
    remedy = "Use the source's algorithm, networks and actor_keys, on a task with the same spaces."
    if not _policy_differences(transfer, source):
        remedy = "Its policy alone fits. To take only that, start from its folder `policies`."
    listed = "".join(f"\n  {fault}" for fault in faults)
    return f"{algorithm.label} cannot start from {name}:{listed}\n{remedy}"
