"""Generation that overlaps with learning, within budgets of staleness."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Metrics, Record, option, trees
from jaxrl.llm.methods.gas import workers
from jaxrl.llm.methods.gas.curriculum import count_levels
from jaxrl.llm.methods.gas.jobs import Budgets, JobTable, Queue, hand_out, stored
from jaxrl.llm.models.decoder import is_concrete
from jaxrl.llm.training.components import REWARD_FAULTS, GRPOConfig, Scheduler, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import repeat_while
from jaxrl.llm.training.rows import Rows, reward_faults, token_mean


class Asynchronous(Scheduler):
    """Workers draw one group each with the newest weights, and an update uses `batch_size`."""

    method: ClassVar[str] = "asynchronous"
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {"gas": ("curriculum", "asynchronous")}

    budgets: Budgets = Budgets()
    workers: int = option(8, "How many jobs run at once.", minimum=1, maximum=1024)
    clock: Literal["virtual", "real"] = option("virtual", "A repeatable simulation, or threads.")
    update_time: float = option(10.0, "The virtual time of an update. A token takes 1.", minimum=0)
    verifier_time: float = option(5.0, "The median virtual delay of a job's rewards.", above=0)
    verifier_spread: float = option(1.0, "The deviation of that delay's logarithm.", minimum=0)

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return self.clock == "real"

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """Workers have the newest weights, and may still be using those before."""
        return 2 * trained * (self.clock == "real")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        count_levels(dataset)
        if self.clock == "real" and math.prod(grpo.mesh or ()) > 1:
            raise ConfigError(
                "With clock=real, gas samples in threads, which would deadlock on a mesh of "
                "several devices. Use clock=virtual, or leave mesh out."
            )

    def init(self, key: jax.Array, context: StepContext) -> Queue:
        levels, size = count_levels(context.dataset), context.trainer.batch_size
        table = JobTable.create(self.budgets, self.workers, levels, size)
        job = jax.eval_shape(context.play_groups, key, jnp.zeros(1, jnp.int32))
        slots = len(table.is_unused)
        groups = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), job)
        return Queue(sampler=super().init(key, context), board=table, groups=groups)

    def collect(
        self, key: jax.Array, state: Queue, context: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        if self.clock == "real" and is_concrete(key):
            state, rows, elapsed = workers.collect(self.budgets, key, state, context)
        else:
            state = self._simulate(key, state, context)
            rows, elapsed = state.batch(), state.board.now
            state = state.replace(sampler=context.trainer.prompts.observe(state.sampler, rows))
        return state, rows, {**_describe(state.board, rows), "time": elapsed}

    def release(self, dataset: TokenizedDataset) -> None:
        workers.stop(dataset)

    def _simulate(self, key: jax.Array, queue: Queue, context: StepContext) -> Queue:
        """Until this iteration's update ends. A job is played at its launch, and hidden a while."""
        settle = functools.partial(_settle, self, context.trainer.prompts, context.dataset)

        def launch(now: tuple[_Clock, Rows]) -> tuple[_Clock, Rows]:
            clock, groups = now
            next_key, play_key, delay_key = jax.random.split(clock.key, 3)
            table, slot, job = clock.table.launched(self.budgets)
            group = context.play_groups(play_key, job.example[None])
            duration = _duration(self, delay_key, group, context.trainer.group_size)
            table = table.finished(slot, table.now + duration, duration)
            return settle(clock.replace(key=next_key, table=table)), stored(groups, slot, group)

        table, never = queue.board.at_version(context.iteration), jnp.float32(jnp.inf)
        clock = settle(_Clock(key=key, sampler=queue.sampler, table=table, update_ends=never))
        with jax.named_scope("launch_jobs"):
            clock, groups = repeat_while(lambda x: x[0].goes_on(), launch, (clock, queue.groups))
        return Queue(sampler=clock.sampler, board=clock.table, groups=groups)


class _Clock(Record):
    key: jax.Array
    sampler: Any
    table: JobTable
    update_ends: jax.Array

    def goes_on(self) -> jax.Array:
        return self.table.now < self.update_ends


@functools.partial(jax.jit, static_argnums=2)
def _settle(
    scheduler: Asynchronous, sampler: Any, dataset: TokenizedDataset, clock: _Clock
) -> _Clock:
    """Lets things happen until a job may be launched, or the update ends."""

    def draw(clock: _Clock) -> _Clock:
        next_key, key = jax.random.split(clock.key)
        state, table = hand_out(key, sampler, dataset, clock.sampler, clock.table)
        return clock.replace(key=next_key, sampler=state, table=table)

    def update_or_wait(clock: _Clock) -> _Clock:
        table, ends = clock.table, jnp.float32(clock.table.now + scheduler.update_time)
        updating = clock.replace(table=table.updating(scheduler.budgets), update_ends=ends)
        later = jnp.where(table.free_at > table.now, table.free_at, jnp.inf).min()
        waited = clock.replace(table=table.replace(now=jnp.minimum(later, clock.update_ends)))
        return trees.select(table.may_update(), updating, waited)

    return jax.lax.while_loop(
        lambda clock: clock.goes_on() & ~clock.table.may_launch(scheduler.budgets).any(),
        lambda clock: jax.lax.cond(clock.table.is_idle().any(), draw, update_or_wait, clock),
        clock,
    )


@jax.jit
def _duration(scheduler: Asynchronous, key: jax.Array, group: Rows, group_size: int) -> jax.Array:
    noise = jnp.clip(scheduler.verifier_spread * jax.random.normal(key), -20, 20)
    return jnp.float32(group.mask.sum() / group_size + scheduler.verifier_time * jnp.exp(noise))


@jax.jit
def _describe(table: JobTable, rows: Rows) -> Metrics:
    return {
        REWARD_FAULTS: reward_faults(rows),
        "staleness": token_mean(table.version - rows.version, rows.is_live),
        "level": table.jobs.level[table.batch].mean(),
    }
