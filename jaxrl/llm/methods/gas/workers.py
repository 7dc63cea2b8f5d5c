"""Threads that roll out while the trainer learns."""

import threading
import time
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.llm.methods.gas.jobs import Budgets, Queue, hand_out, stored
from jaxrl.llm.training import updates
from jaxrl.llm.training.components import StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows


def collect(
    budgets: Budgets, key: jax.Array, queue: Queue, context: StepContext
) -> tuple[Queue, Rows, jax.Array]:
    """The queue to save, the next batch, and the seconds since the last one."""
    pools, run = context.dataset.background, threading.get_ident()
    if run not in pools or not pools[run].continues(queue):
        stop(context.dataset)
        pools[run] = WorkerPool(budgets, queue)
    return pools[run].collect(key, context)


def stop(dataset: TokenizedDataset) -> None:
    """Ends the workers of the run that this thread drives."""
    if pool := dataset.background.pop(threading.get_ident(), None):
        pool.stop()


class WorkerPool:
    """In its table the time is always 0, and a job's finish is infinite until it is done."""

    def __init__(self, budgets: Budgets, queue: Queue) -> None:
        self._budgets, self._queue, self._saved = budgets, queue, queue
        self._executor = futures.ThreadPoolExecutor(len(queue.board.held), "jaxrl-rollout")
        self._jobs: set[futures.Future[None]] = set()
        self._lock, self._compiling = threading.Lock(), threading.Lock()
        self._is_new, self._is_compiled, self._is_stopped = True, False, False
        self._last_batch_at = time.perf_counter()

    def continues(self, queue: Queue) -> bool:
        """Whether this is the queue that it last returned."""
        pairs = zip(*(jax.tree.leaves(x.board) for x in (queue, self._saved)), strict=False)
        return all(np.array_equal(*pair) for pair in pairs)

    def collect(self, key: jax.Array, context: StepContext) -> tuple[Queue, Rows, jax.Array]:
        """Gives the workers the new weights, and waits for a batch."""
        # The update uses the trainer's arrays up. Until it is over, workers keep the older ones.
        weights = jax.block_until_ready(jax.tree.map(jnp.copy, updates.trained(context.model)))
        with self._lock:
            self._key = key
            self._context = context.replace(model=updates.assemble(context.model, weights))
            self._change(board=self._queue.board.at_version(context.iteration))
            self._dispatch()
        while True:
            with self._lock:
                done, self._jobs = futures.wait(self._jobs, timeout=0)
                for job in done:
                    job.result()  # It raises a worker's error here.
                if self._queue.board.may_update():
                    return self._take_batch()
                running = set(self._jobs)
            futures.wait(running, return_when=futures.FIRST_COMPLETED)

    def stop(self) -> None:
        """Waits for the jobs that are running, and launches no more."""
        with self._lock:
            self._is_stopped = True
        self._executor.shutdown(cancel_futures=True)

    def _take_batch(self) -> tuple[Queue, Rows, jax.Array]:
        self._change(board=self._queue.board.updating(self._budgets))
        rows = self._queue.batch()
        self._change(sampler=self._context.trainer.prompts.observe(self._queue.sampler, rows))
        self._dispatch()
        self._saved = self._queue
        since, self._last_batch_at = self._last_batch_at, time.perf_counter()
        return self._saved, rows, jnp.float32(self._last_batch_at - since)

    def _dispatch(self) -> None:
        if self._is_new:  # A checkpoint's running jobs start again, with the same deadlines.
            table, self._is_new = self._queue.board, False
            for slot in np.flatnonzero(table.is_unused & jnp.isinf(table.jobs.finish)):
                self._submit(int(slot), table.jobs.example[slot])
        sampler, dataset = self._context.trainer.prompts, self._context.dataset
        while not self._is_stopped:
            state, table = self._queue.sampler, self._queue.board
            if table.may_launch(self._budgets).any():
                table, slot, job = table.launched(self._budgets)
                self._change(board=table)
                self._submit(int(slot), job.example)
            elif table.is_idle().any():
                state, table = hand_out(self._next_key(), sampler, dataset, state, table)
                self._change(sampler=state, board=table)
            else:
                break

    def _submit(self, slot: int, example: jax.Array) -> None:
        arguments = slot, self._context, self._next_key(), example[None]
        self._jobs.add(self._executor.submit(self._work, *arguments))

    def _work(self, slot: int, context: StepContext, key: jax.Array, ids: jax.Array) -> None:
        with self._compiling:  # Or every worker would compile the same programs.
            if not self._is_compiled:
                context.play_groups(key, ids)
                self._is_compiled = True
        if self._is_stopped:
            return
        began = time.perf_counter()
        group = jax.block_until_ready(context.play_groups(key, ids))
        seconds = time.perf_counter() - began
        with self._lock:
            table = self._queue.board.finished(slot, 0.0, seconds)
            self._change(board=table, groups=stored(self._queue.groups, slot, group))
            self._dispatch()

    def _change(self, **changes: Any) -> None:
        self._queue = self._queue.replace(**changes)

    def _next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key
