"""Generation that overlaps with learning, within budgets of staleness."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.config import option
from jaxrl.core.metrics import Metrics
from jaxrl.core.record import Record
from jaxrl.llm.methods.gas import crew
from jaxrl.llm.methods.gas.board import Board, Budgets
from jaxrl.llm.methods.gas.curriculum import count_levels
from jaxrl.llm.methods.gas.queue import Queue, hand_out, stored
from jaxrl.llm.models.decoder import is_concrete
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import repeat_while
from jaxrl.llm.training.losses import token_mean
from jaxrl.llm.training.rewards import reward_faults
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import REWARD_FAULTS, Scheduler
from jaxrl.llm.training.step_context import StepContext


class Asynchronous(Scheduler):
    """Workers draw one group each with the newest weights, and an update uses `batch_size`."""

    method: ClassVar[str] = "asynchronous"
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {"gas": ("curriculum", "asynchronous")}

    budgets: Budgets = Budgets()
    workers: int = option(8, "How many jobs run at once.", minimum=1, maximum=1024)
    clock: Literal["virtual", "real"] = option("virtual", "A repeatable simulation, or threads.")
    update_time: float = option(10.0, "Virtual: an update's. A token takes 1.", minimum=0)
    verifier_time: float = option(5.0, "Virtual: the median delay of a job's rewards.", above=0)
    verifier_spread: float = option(1.0, "Virtual: the deviation of its logarithm.", minimum=0)

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        return self.clock == "real"

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        count_levels(corpus)

    def init(self, key: jax.Array, workshop: StepContext) -> Queue:
        levels, size = count_levels(workshop.corpus), workshop.grpo.batch_size
        board = Board.create(self.budgets, self.workers, levels, size)
        job = jax.eval_shape(workshop.play_groups, key, jnp.zeros(1, jnp.int32))
        groups = jax.tree.map(
            lambda x: jnp.zeros((len(board.is_unused), *x.shape[1:]), x.dtype), job
        )
        return Queue(sampler=super().init(key, workshop), board=board, groups=groups)

    def collect(
        self, key: jax.Array, state: Queue, workshop: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        if self.clock == "real" and is_concrete(key):
            state, rows, elapsed = crew.collect(self.budgets, key, state, workshop)
        else:
            state = self._simulate(key, state, workshop)
            rows, elapsed = state.batch(), state.board.now
            state = state.replace(sampler=workshop.grpo.prompts.observe(state.sampler, rows))
        return state, rows, {**_describe(state.board, rows), "time": elapsed}

    def release(self) -> None:
        crew.dismiss()

    def _simulate(self, key: jax.Array, queue: Queue, workshop: StepContext) -> Queue:
        """Until this iteration's update ends. A job is played at its launch, and hidden a while."""
        settle = functools.partial(_settle, self, workshop.grpo.prompts, workshop.corpus)

        def launch(now: tuple[_Clock, Rows]) -> tuple[_Clock, Rows]:
            clock, groups = now
            next_key, play_key, delay_key = jax.random.split(clock.key, 3)
            board, slot, job = clock.board.launched(self.budgets)
            group = workshop.play_groups(play_key, job.example[None])
            duration = _duration(self, delay_key, group, workshop.grpo.group_size)
            board = board.finished(slot, board.now + duration, duration)
            return settle(clock.replace(key=next_key, board=board)), stored(groups, slot, group)

        board, never = queue.board.at_version(workshop.iteration), jnp.float32(jnp.inf)
        clock = settle(_Clock(key=key, sampler=queue.sampler, board=board, update_ends=never))
        with jax.named_scope("launch_jobs"):
            clock, groups = repeat_while(lambda x: x[0].goes_on(), launch, (clock, queue.groups))
        return Queue(sampler=clock.sampler, board=clock.board, groups=groups)


class _Clock(Record):
    key: jax.Array
    sampler: Any
    board: Board
    update_ends: jax.Array

    def goes_on(self) -> jax.Array:
        return self.board.now < self.update_ends


@functools.partial(jax.jit, static_argnums=2)
def _settle(
    scheduler: Asynchronous, sampler: Any, corpus: TokenizedDataset, clock: _Clock
) -> _Clock:
    """Lets things happen until a job may be launched, or the update ends."""

    def draw(clock: _Clock) -> _Clock:
        next_key, key = jax.random.split(clock.key)
        state, board = hand_out(key, sampler, corpus, clock.sampler, clock.board)
        return clock.replace(key=next_key, sampler=state, board=board)

    def update_or_wait(clock: _Clock) -> _Clock:
        board, ends = clock.board, jnp.float32(clock.board.now + scheduler.update_time)
        updating = clock.replace(board=board.updating(scheduler.budgets), update_ends=ends)
        later = jnp.where(board.free_at > board.now, board.free_at, jnp.inf).min()
        waited = clock.replace(board=board.replace(now=jnp.minimum(later, clock.update_ends)))
        return trees.select(board.may_update(), updating, waited)

    return jax.lax.while_loop(
        lambda clock: clock.goes_on() & ~clock.board.may_launch(scheduler.budgets).any(),
        lambda clock: jax.lax.cond(clock.board.is_idle().any(), draw, update_or_wait, clock),
        clock,
    )


@jax.jit
def _duration(scheduler: Asynchronous, key: jax.Array, group: Rows, group_size: int) -> jax.Array:
    noise = jnp.clip(scheduler.verifier_spread * jax.random.normal(key), -20, 20)
    return jnp.float32(group.mask.sum() / group_size + scheduler.verifier_time * jnp.exp(noise))


@jax.jit
def _describe(board: Board, rows: Rows) -> Metrics:
    return {
        REWARD_FAULTS: reward_faults(rows),
        "staleness": token_mean(board.version - rows.version, rows.is_live),
        "level": board.jobs.level[board.batch].mean(),
    }
