"""The flags that join the processes of one sweep, or of one model."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
from absl import flags

from jaxrl.core import ConfigError, JaxrlError, checked, lockstep
from jaxrl.runner.compile.disk_cache import shared_or_none
from jaxrl.runner.process_group import ProcessGroup

# JAX's own 100 s would keep the directory locked for that long after a process has died.
_SECONDS_TO_MISS_A_PROCESS = 30


def define_flags(values: flags.FlagValues) -> None:
    """Slurm, MPI and Cloud TPUs tell JAX the last three."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    flags.DEFINE_bool(
        "distributed", False, "Share the sweep, or a mesh, among hosts.", flag_values=values
    )
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.", flag_values=values)
    integer("num_processes", None, "With --coordinator: how many take part.")
    integer("process_id", None, "And this one's number, from 0.")


def join(values: flags.FlagValues) -> bool:
    """Waits for the other processes, if there are any. It must precede every use of JAX."""
    given = [values.coordinator, values.num_processes, values.process_id]
    address, count, index = given
    if given.count(None) == len(given):
        if not values.distributed:
            return False
    elif None in given:
        raise ConfigError("Give all of --coordinator, --num_processes and --process_id, or none.")
    else:
        checked("process_id", index, int, minimum=0, maximum=count - 1)
        if not re.fullmatch(r".+:\d{1,5}", address):
            raise ConfigError(f"--coordinator={address} must be HOST:PORT.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # Processes on one machine need no port that the network can reach.
    is_loopback = address and address.startswith(("localhost:", "127.0.0.1:"))
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            local_device_ids=None if address else _own_gpus(),
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if is_loopback else None,
            heartbeat_timeout_seconds=_SECONDS_TO_MISS_A_PROCESS,
        )
    except ValueError as error:
        raise ConfigError(
            f"JAX found no cluster ({error}). Give --coordinator, --num_processes and --process_id."
        ) from error
    except RuntimeError as error:
        raise JaxrlError(f"Could not join the other processes: {error}") from error
    if is_loopback:
        _keep_arrays_on_loopback()
    return True


@contextlib.contextmanager
def sharing_a_model(values: flags.FlagValues) -> Iterator[bool]:
    """Joins any other processes, in lockstep. It gives whether there are any."""
    group = ProcessGroup(join(values))
    if group.size == 1:
        yield False
        return
    with group.sharing_failures(), group.planning_alike(), group.in_lockstep(), shared_or_none():
        yield True
        lockstep.gather()  # So that all fail if the leader cannot write the last of its output.


def _keep_arrays_on_loopback() -> None:
    """CPUs exchange them by Gloo, which JAX has listen at the address of the machine's name."""
    from jax._src import distributed, lib, xla_bridge

    def make_client() -> Any:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(lib._jax.make_gloo_tcp_collectives(client, "127.0.0.1"))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def _own_gpus() -> list[int] | None:
    """This task's share of its node's GPUs, where JAX would take one. Empty means all it sees."""
    place = _place_on_node()
    if place is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, tasks = place
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    visible = len(listed.split(",")) if listed else on_node
    # With --gpus-per-task or --gpu-bind, Slurm shows each task its own GPUs only.
    per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if tasks == 1 or per_task == str(visible) or visible < on_node:
        return []
    if not visible:
        return None
    first = rank * visible // tasks
    return list(range(first, max(first + 1, (rank + 1) * visible // tasks)))


def _place_on_node() -> tuple[int, int] | None:
    """This task's number among those of its node, and how many they are."""
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # Under mpirun, Slurm's variables describe its daemons.
        return int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in env:
        return None
    # For example, "2(x3),1" is three nodes with two tasks each, and then a node with one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    return int(env["SLURM_LOCALID"]), tasks[int(env["SLURM_NODEID"])]
