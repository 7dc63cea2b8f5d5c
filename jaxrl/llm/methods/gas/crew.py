"""Threads that roll out while the trainer learns."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.llm.methods.gas.board import Budgets
from jaxrl.llm.methods.gas.queue import Queue, hand_out, stored
from jaxrl.llm.training import updates
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.step_context import StepContext

_current = threading.local()


def collect(
    budgets: Budgets, key: jax.Array, queue: Queue, workshop: StepContext
) -> tuple[Queue, Rows, jax.Array]:
    """The queue to save, the next batch, and the seconds since the last one."""
    crew: _Crew | None = getattr(_current, "crew", None)
    if crew is None or not crew.continues(queue):
        dismiss()
        crew = _current.crew = _Crew(budgets, queue)
    return crew.collect(key, workshop)


def dismiss() -> None:
    """Waits for the jobs that are running, and launches no more."""
    if crew := vars(_current).pop("crew", None):
        crew.dismiss()


class _Crew:
    """On its board the time is always 0, and a job's finish is infinite until it is done."""

    def __init__(self, budgets: Budgets, queue: Queue) -> None:
        self._budgets, self._queue, self._saved = budgets, queue, queue
        self._pool = ThreadPoolExecutor(len(queue.board.held), "jaxrl-rollout")
        self._changed, self._compiling = threading.Condition(), threading.Lock()
        self._is_new, self._is_compiled, self._is_dismissed = True, False, False
        self._error: BaseException | None = None
        self._last_batch_at = time.perf_counter()

    def continues(self, queue: Queue) -> bool:
        pairs = zip(*(jax.tree.leaves(x.board) for x in (queue, self._saved)), strict=False)
        return all(np.array_equal(*pair) for pair in pairs)

    def collect(self, key: jax.Array, workshop: StepContext) -> tuple[Queue, Rows, jax.Array]:
        # The update uses the trainer's arrays up. Until it is over, workers keep the older ones.
        weights = jax.block_until_ready(jax.tree.map(jnp.copy, updates.trained(workshop.model)))
        with self._changed:
            self._key = key
            self._workshop = workshop.replace(model=updates.assemble(workshop.model, weights))
            self._change(board=self._queue.board.at_version(workshop.iteration))
            self._dispatch()
            self._changed.wait_for(lambda: self._error or self._queue.board.may_update())
            if self._error:
                raise self._error
            self._change(board=self._queue.board.updating(self._budgets))
            rows = self._queue.batch()
            self._change(sampler=workshop.grpo.prompts.observe(self._queue.sampler, rows))
            self._dispatch()
            self._saved = self._queue
        since, self._last_batch_at = self._last_batch_at, time.perf_counter()
        return self._saved, rows, jnp.float32(self._last_batch_at - since)

    def dismiss(self) -> None:
        with self._changed:
            self._is_dismissed = True
        self._pool.shutdown(cancel_futures=True)

    def _dispatch(self) -> None:
        if self._is_new:  # A checkpoint's running jobs start again, with the same deadlines.
            board, self._is_new = self._queue.board, False
            for slot in np.flatnonzero(board.is_unused & jnp.isinf(board.jobs.finish)):
                self._submit(int(slot), board.jobs.example[slot])
        sampler, corpus = self._workshop.grpo.prompts, self._workshop.corpus
        while not self._is_dismissed:
            queue = self._queue
            if queue.board.may_launch(self._budgets).any():
                board, slot, job = queue.board.launched(self._budgets)
                self._change(board=board)
                self._submit(int(slot), job.example)
            elif queue.board.is_idle().any():
                state, board = hand_out(
                    self._next_key(), sampler, corpus, queue.sampler, queue.board
                )
                self._change(sampler=state, board=board)
            else:
                break

    def _submit(self, slot: int, example: jax.Array) -> None:
        self._pool.submit(self._work, slot, self._workshop, self._next_key(), example[None])

    def _work(self, slot: int, workshop: StepContext, key: jax.Array, ids: jax.Array) -> None:
        try:
            with self._compiling:  # Or every worker would compile the same programs.
                if not self._is_compiled:
                    workshop.play_groups(key, ids)
                    self._is_compiled = True
            if self._is_dismissed:
                return
            began = time.perf_counter()
            group = jax.block_until_ready(workshop.play_groups(key, ids))
            seconds = time.perf_counter() - began
            with self._changed:
                self._change(
                    board=self._queue.board.finished(slot, 0.0, seconds),
                    groups=stored(self._queue.groups, slot, group),
                )
                self._dispatch()
                self._changed.notify_all()
        except BaseException as error:  # The trainer raises it.
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _change(self, **changes: Any) -> None:
        self._queue = self._queue.replace(**changes)

    def _next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key
