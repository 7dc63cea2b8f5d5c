"""The stored runs, and what is observed of them: then by `write.py`, and now by the tests.

An archive holds `run/`, any file that its command reads, and `expected.json`.
"""

import contextlib
import dataclasses
import json
import tarfile
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl import llm
from jaxrl.core.record import Record, type_name
from jaxrl.mean_field.policies import PopulationPolicy
from jaxrl.risk.policies import CVaRPolicy

FOLDER = Path(__file__).parent
SUFFIX = ".tar.xz"
HUB_MODEL = "maker/tiny"
"""Adapters name a local base by its absolute path, so the stored ones have theirs on a mock hub."""
VALUE_MODEL = "value_model.npz"
_HUB_FILES = FOLDER.parent / "llm" / "checkpoints" / "llama"
_TEXT = "b?? a"


def archives():
    """Those of every format, by a name such as `format_1/sft`."""
    paths = sorted(FOLDER.glob(f"format_*/*{SUFFIX}"))
    return {f"{path.parent.name}/{path.name.removesuffix(SUFFIX)}": path for path in paths}


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")


def read(archive, member="expected.json"):
    with tarfile.open(archive) as tar:
        return json.load(tar.extractfile(member))


@contextlib.contextmanager
def working_in(folder):
    """Where a stored command finds its files."""
    hub = {
        "hf_hub_download": lambda name, file, revision: str(_HUB_FILES / file),
        "list_repo_files": lambda name, revision: [path.name for path in _HUB_FILES.iterdir()],
    }
    with contextlib.chdir(folder), mock.patch.multiple(huggingface_hub, **hub):
        yield


def classes_in(tree):
    """The names of the records in a state or a policy."""
    found = set()

    def visit(node):
        if isinstance(node, Record):
            found.add(type_name(type(node)))
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return found


def contents(workdir):
    """What a run directory holds besides its weights, as JSON data."""
    result = jaxrl.load_result(workdir)
    snapshots = {}
    for path in sorted(Path(workdir).glob("snapshots/run_*.npz")):
        run = int(path.stem.removeprefix("run_"))
        with np.load(path) as arrays:
            names = [x.removeprefix("root/arrays/") for x in arrays if x != "header"]
        snapshots[str(run)] = {name: result.snapshot(name, run).tolist() for name in names}
    return {
        "runs": [dataclasses.asdict(run) for run in result.runs],
        "metrics": result.metrics,
        "samples": result.samples,
        "snapshots": snapshots,
    }


def behaviour(workdir, inputs):
    """What each policy and each exported model in a run directory makes of `inputs`.

    A value model beside the directory is asked too.
    """
    found, result = {}, jaxrl.load_result(workdir)
    for run in (one.run for one in result.runs if one.steps):
        outputs = _outputs(result.policy(run), inputs)
        if (folder := Path(workdir, "models", f"run_{run}")).exists():
            outputs["exported"] = _read_text(llm.load_model(folder), llm.load_tokenizer(folder))
        found |= {f"run_{run}/{name}": np.asarray(x).tolist() for name, x in outputs.items()}
    if (path := Path(workdir).with_name(VALUE_MODEL)).exists():
        chances = llm.ValueModel.load(path).predict(["a", _TEXT], {"b?": 1.0, "c??": 0.0})
        found["value_model"] = chances.tolist()
    return found


def _outputs(policy, inputs):
    if isinstance(policy, llm.LanguagePolicy):
        return {"logits": _read_text(policy.model, policy.tokenizer)}
    observations = np.array(inputs["values"], inputs["dtype"])
    if isinstance(policy, PopulationPolicy):
        return {"tables": _tabulate(policy, observations)}
    outputs = _play(policy, observations)
    return outputs | ({"values": policy.start_values} if isinstance(policy, CVaRPolicy) else {})


_logits = jax.jit(llm.Decoder.__call__)


def _read_text(model, tokenizer):
    return np.asarray(_logits(model, np.array([tokenizer.encode(_TEXT)])))[0, :, ::16]


@jax.jit
def _tabulate(policy, public):
    return jax.lax.scan(policy.table, policy.initial_carry(), public)[1]


@jax.jit
def _play(policy, observations):
    """Along a made-up episode with a reward of -1 a step."""

    def episode(keys):
        def act(carry, now):
            decision = policy.act(now[0], carry, now[1], jnp.float32(-1))
            return decision.carry, decision.action

        return jax.lax.scan(act, policy.initial_carry(), (keys, observations))

    keys = jax.random.split(jax.random.key(0), len(observations))
    carry, actions = episode(None)
    memory = [jnp.ravel(x).astype(float) for x in jax.tree.leaves(carry)]
    outputs = {"actions": actions, "sampled": episode(keys)[1]}
    return outputs | ({"memory": jnp.concatenate(memory)} if memory else {})
