"""The rules of launching and using jobs. The virtual clock and real workers share them.

A job is one prompt with its group. It lies in a slot from its launch until an update has used it.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Config, Record, option, static, trees
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows

_NO_JOB = -1


class Budgets(Config):
    """How many updates old a job may be when it is used."""

    base: float = option(
        8.0, "Staleness allowed at the easiest level. 0 is synchronous.", minimum=0
    )
    decay: float = option(0.5, "Each level has exp(-this) times the last one's.", minimum=0)
    slack: float = option(
        2.0, "Slow levels get up to this factor, and fast ones lose it.", minimum=1
    )
    most: int = option(16, "No budget is higher. It sizes the queue.", minimum=0, maximum=256)
    duration_rate: float = option(0.1, "A job's weight in the mean durations.", above=0, maximum=1)

    def of(self, level: Any, slowness: Any) -> jax.Array:
        """`slowness` is a level's mean duration over that of all jobs."""
        slack = jnp.clip(jnp.sqrt(slowness), 1 / self.slack, self.slack)
        budget = jnp.floor(self.base * slack * jnp.exp(-self.decay * level))
        return jnp.minimum(budget, self.most).astype(jnp.int32)


class Job(Record):
    """With a leading axis, the jobs of all slots."""

    example: jax.Array
    level: jax.Array
    deadline: jax.Array
    """The last version from which an update may use it."""
    worker: jax.Array
    finish: jax.Array
    duration: jax.Array


class JobTable(Record):
    """All but the jobs' rows."""

    jobs: Job
    is_unused: jax.Array
    batch: jax.Array
    """The slots that the latest update took."""
    held: jax.Array
    """For each worker, the example that it has drawn and not yet launched."""
    held_level: jax.Array
    free_at: jax.Array
    durations: jax.Array
    """The mean of each level, and last that of all jobs; 0 while unknown."""
    now: jax.Array
    version: jax.Array
    is_updating: jax.Array
    batch_size: int = static()

    @classmethod
    def create(cls, budgets: Budgets, workers: int, levels: int, batch_size: int) -> Self:
        """With enough slots for any set of jobs that can meet its deadlines."""
        slots = batch_size * (budgets.most + 1)
        whole = {x: jnp.zeros(slots, jnp.int32) for x in ("example", "level", "deadline", "worker")}
        times = {x: jnp.zeros(slots, jnp.float32) for x in ("finish", "duration")}
        return cls(
            jobs=Job(**whole, **times),
            is_unused=jnp.zeros(slots, bool),
            batch=jnp.zeros(batch_size, jnp.int32),
            held=jnp.full(workers, _NO_JOB, jnp.int32),
            held_level=jnp.zeros(workers, jnp.int32),
            free_at=jnp.zeros(workers, jnp.float32),
            durations=jnp.zeros(levels + 1, jnp.float32),
            now=jnp.float32(0),
            version=jnp.int32(0),
            is_updating=jnp.array(False),
            batch_size=batch_size,
        )

    @jax.jit
    def at_version(self, version: Any) -> Self:
        """After an update. Time counts from now, so that float32 stays precise."""
        return self.replace(
            jobs=self.jobs.replace(finish=jnp.maximum(self.jobs.finish - self.now, 0)),
            free_at=jnp.maximum(self.free_at - self.now, 0),
            now=jnp.zeros_like(self.now),
            version=jnp.asarray(version, jnp.int32),
            is_updating=jnp.array(False),
        )

    @jax.jit
    def is_idle(self) -> jax.Array:
        """Which workers are free and have drawn no job."""
        return (self.free_at <= self.now) & (self.held == _NO_JOB)

    @jax.jit
    def handed(self, example: jax.Array, level: jax.Array) -> Self:
        """The first idle worker keeps this job until it may launch it."""
        worker = self.is_idle().argmax()
        return self.replace(
            held=self.held.at[worker].set(example), held_level=self.held_level.at[worker].set(level)
        )

    @jax.jit
    def may_launch(self, budgets: Budgets) -> jax.Array:
        """Which workers hold a job that leaves all deadlines within reach."""

        def fits(deadline: jax.Array) -> jax.Array:
            deadlines = jnp.append(self.jobs.deadline, deadline)
            counts = jnp.append(self.is_unused, True)
            return self._is_schedulable(deadlines, counts, self.version + self.is_updating)

        return (self.held != _NO_JOB) & jax.vmap(fits)(self._deadlines(budgets))

    @jax.jit
    def launched(self, budgets: Budgets) -> tuple[Self, jax.Array, Job]:
        """The first worker that may launch does so. Its job runs until `finished` says when."""
        worker = self.may_launch(budgets).argmax().astype(jnp.int32)
        in_use = jnp.zeros_like(self.is_unused).at[self.batch].set(self.is_updating)
        slot = (self.is_unused | in_use).argmin()
        job = Job(
            example=self.held[worker],
            level=self.held_level[worker],
            deadline=self._deadlines(budgets)[worker],
            worker=worker,
            finish=jnp.float32(jnp.inf),
            duration=jnp.float32(0),
        )
        table = self.replace(
            jobs=jax.tree.map(lambda x, new: x.at[slot].set(new), self.jobs, job),
            is_unused=self.is_unused.at[slot].set(True),
            held=self.held.at[worker].set(_NO_JOB),
            free_at=self.free_at.at[worker].set(jnp.inf),
        )
        return table, slot, job

    @jax.jit
    def finished(self, slot: Any, time: Any, duration: Any) -> Self:
        """A job's result may be used, and its worker is free, from this time on."""
        jobs = self.jobs
        return self.replace(
            jobs=jobs.replace(
                finish=jobs.finish.at[slot].set(time), duration=jobs.duration.at[slot].set(duration)
            ),
            free_at=self.free_at.at[jobs.worker[slot]].set(time),
        )

    @jax.jit
    def may_update(self) -> jax.Array:
        """Whether the finished jobs that are due first leave the others within reach."""
        batch, is_full = self._next_batch()
        rest = self.is_unused.at[batch].set(False)
        is_safe = self._is_schedulable(self.jobs.deadline, rest, self.version + 1)
        return is_full & is_safe & ~self.is_updating

    @jax.jit
    def updating(self, budgets: Budgets) -> Self:
        """An update takes those jobs, and their durations are noted."""

        def note(means: jax.Array, slot: jax.Array) -> tuple[jax.Array, None]:
            places = jnp.array([self.jobs.level[slot], len(means) - 1])
            rate = jnp.where(means[places] > 0, budgets.duration_rate, 1)
            change = rate * (self.jobs.duration[slot] - means[places])
            return means.at[places].add(change.astype(means.dtype)), None

        batch = self._next_batch()[0]
        return self.replace(
            batch=batch,
            is_unused=self.is_unused.at[batch].set(False),
            durations=jax.lax.scan(note, self.durations, batch)[0],
            is_updating=jnp.array(True),
        )

    def _next_batch(self) -> tuple[jax.Array, jax.Array]:
        is_ready = self.is_unused & (self.jobs.finish <= self.now)
        order = jnp.lexsort((self.jobs.deadline, ~is_ready)).astype(jnp.int32)
        return order[: self.batch_size], is_ready.sum() >= self.batch_size

    def _deadlines(self, budgets: Budgets) -> jax.Array:
        own = self.durations[self.held_level]
        slowness = trees.select(own > 0, own / self.durations[-1], jnp.ones_like(own))
        return self.version + budgets.of(self.held_level, slowness)

    def _is_schedulable(self, deadlines: jax.Array, counts: jax.Array, first: Any) -> jax.Array:
        """Whether updates from version `first` on can use each of some jobs in time."""
        never = jnp.iinfo(deadlines.dtype).max
        due = jnp.sort(jnp.where(counts, deadlines, never))
        return (due >= first + jnp.arange(len(due)) // self.batch_size).all()


class Queue(Record):
    """The jobs that no update has used yet."""

    sampler: Any
    board: JobTable
    groups: Rows
    """With a leading axis of slots."""

    @jax.jit
    def batch(self) -> Rows:
        """The rows that the latest update took."""
        return jax.tree.map(lambda x: x[self.board.batch], self.groups).joined()


@functools.partial(jax.jit, static_argnums=2)
def hand_out(
    key: jax.Array, sampler: Any, dataset: TokenizedDataset, state: Any, table: JobTable
) -> Any:
    """The sampler's next state, and the table on which an idle worker holds a new job."""
    state, prompts = sampler.draw(key, state, dataset, 1)
    return state, table.handed(prompts.ids[0], jnp.asarray(dataset.levels)[prompts.ids[0]])


@jax.jit
def stored(groups: Rows, slot: Any, group: Rows) -> Rows:
    """With one more job's rows."""
    return jax.tree.map(lambda x, new: x.at[slot].set(new[0]), groups, group)
