import os
import re
import subprocess
import types

import jax
import pytest
from absl import flags
from jax._src import clusters, distributed

from jaxrl.experiments.cli import cluster
from tests.helpers import ROOT

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_GPUS_ON_NODE": "8"}
MPI = {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    ("tasks", "node", "rank", "variables", "expected"),
    [
        ("1(x4)", 2, 0, EIGHT, "all"),
        ("1(x4)", 2, 0, {}, "all"),
        ("8(x4)", 2, 5, EIGHT, "5"),
        ("8(x4)", 2, 5, {}, "5"),
        ("2(x3),1", 2, 1, EIGHT, "4,5,6,7"),
        ("2(x3),1", 3, 0, EIGHT, "all"),
        ("1,3", 1, 1, {"SLURM_GPUS_ON_NODE": "8"}, "2,3,4"),
        ("16", 0, 15, EIGHT, "7"),
        ("2", 0, 1, {"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, "2,3"),
        ("8", 0, 5, EIGHT | {"CUDA_VISIBLE_DEVICES": "5"}, "all"),
        ("2", 0, 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, "all"),
        ("1(x4)", 2, 0, EIGHT | {"JAX_LOCAL_DEVICE_IDS": "1,3"}, "1,3"),
        ("1(x4)", 2, 0, EIGHT | MPI, "4,5,6,7"),
    ],
)
def test_the_tasks_of_a_node_share_its_gpus(tasks, node, rank, variables, expected, monkeypatch):
    """JAX starts up, knowing no cluster but Slurm, and is stopped before it connects."""
    job = {"JOB_ID": 7, "STEP_NODELIST": "localhost", "NTASKS": 32, "PROCID": 1, "LOCALID": rank}
    job |= {"NODEID": node, "STEP_TASKS_PER_NODE": tasks}
    settings = {"jax_cuda_visible_devices": "all"}

    def stop(*arguments, **options):
        raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(os, "environ", {f"SLURM_{k}": str(x) for k, x in job.items()} | variables)
        patch.setattr(clusters.ClusterEnv, "_cluster_types", [clusters.SlurmCluster])
        patch.setattr(distributed._jax, "get_distributed_runtime_client", stop)
        patch.setattr(distributed, "config", types.SimpleNamespace(update=settings.__setitem__))
        patch.setattr(jax.config, "update", settings.__setitem__)
        patch.setattr(jax.distributed, "initialize", distributed.State().initialize)
        cluster.define_flags(values := flags.FlagValues())
        values(["jaxrl", "--distributed"])
        cluster.join(values)
    assert settings["jax_cuda_visible_devices"] == expected


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"),
    [(143, "", True), (143, "19", True), (143, "20", False), (0, "", False), (2, "", False)],
)
def test_the_manuals_job_queues_itself_again_only_when_time_ran_out(status, restarts, requeued):
    manual = (ROOT / "docs/guides/scale.md").read_text()
    script = re.search(r"#SBATCH.*?(?=```)", manual, re.DOTALL).group()
    stand_ins = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    variables = {"PATH": os.defpath, "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts}
    ran = subprocess.run(["bash", "-c", stand_ins + script], env=variables, capture_output=True)
    assert (ran.returncode, ran.stdout) == (status, b"requeue 7\n" * requeued)
