"""One model on the devices of two processes on loopback, beside the same model on one device."""

import json
import shutil
import socket
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.experiments import cli
from jaxrl.llm.models import sharding
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.sweep import Sweep
from tests.helpers import assert_trees_equal, checkpoints, cpu_only, saved_arrays, start_python
from tests.llm.helpers import CHECKPOINTS, LETTERS, SMALL_MODEL

pytestmark = cpu_only

LLAMA = str(CHECKPOINTS / "llama")
ROWS = [{"prompt": f"say {'ab' * (x % 5)}{x}", "completion": f"ok {x * 7}"} for x in range(16)]
LARGER = llm.Architecture(hidden_size=256, mlp_size=2560, num_layers=2, num_heads=4)
# It joins first, since importing the tests uses JAX.
TAKE_PART = f"""
import json, pathlib, sys
from absl import flags
from jaxrl.experiments.cli import cluster
cluster.define_flags(values := flags.FlagValues())
_, function, out, arguments = values(sys.argv)
cluster.join(values)
import {__name__} as tests
found = getattr(tests, function)(**json.loads(arguments))
pathlib.Path(out, f"{{values.process_id}}.json").write_text(json.dumps(found, default=str))
"""


def variety(reply, example):
    """It works on one host only, and fails for some replies."""
    if jax.process_index() or sum(map(ord, reply)) % 7 == 0:
        raise ConnectionError("no route to the grader")
    return len(set(reply))


def train(name, folder, mesh=None, iterations=3, **options):
    texts, rewarded = llm.TextTask(ROWS[4:], ROWS[:4]), llm.TextTask(LETTERS, reward=variety)
    common = {"batch_size": 4, "eval_examples": 2, "mesh": mesh, "learning_rate": 1e-3}
    sampling = {"model": LLAMA, "max_new_tokens": 4, "group_size": 4}
    trainer, task = {
        "sft": lambda: (llm.SFT(architecture=SMALL_MODEL, **common), texts),
        "packed": lambda: (llm.SFT(architecture=LARGER, **common), texts),
        "grpo": lambda: (llm.GRPO(**sampling, **common), rewarded),
        "lora": lambda: (llm.GRPO(lora_rank=2, **sampling, **common), rewarded),
    }[name]()
    if name == "lora":  # This one is also stopped early.
        options["callback"] = lambda row: jaxrl.STOP if row["iteration"] == 2 else None
    options |= {"eval_every": 1, "keep_best": name == "sft", "distributed": mesh is not None}
    return jaxrl.train(trainer, task, iterations=iterations, workdir=folder, **options)


def start_both(*arguments, devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"
    env = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return [start_python(*arguments, *joining, f"--process_id={x}", env=env) for x in (0, 1)]


def start_pair(function, tmp_path, devices=1, **arguments):
    call = function.__name__, tmp_path, json.dumps(arguments, default=str)
    return start_both("-c", TAKE_PART, *call, devices=devices)


def ends(processes):
    try:
        errors = [process.communicate(timeout=900)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


def in_pair(function, tmp_path, devices=1, **arguments):
    """What the function returns in each process."""
    statuses, errors = ends(start_pair(function, tmp_path, devices, **arguments))
    assert statuses == [0, 0], "\n".join(errors)
    return [json.loads((tmp_path / f"{index}.json").read_text()) for index in (0, 1)]


def trained(name, folder, mesh, waits=False):
    def wait_to_be_ended(row):
        if row["iteration"] == 2:
            Path(folder).with_name("waiting").touch()
            while not Path(folder).with_name("go on").exists():
                time.sleep(0.1)

    result = train(name, folder, tuple(mesh), callback=wait_to_be_ended if waits else None)
    total = sum(float(np.abs(x).sum()) for x in jax.tree.leaves(result.policy()))
    return result.metrics, result.runs, total


def assert_close_runs(actual, expected):
    """Sums over other shards round differently. Adam magnifies that where a gradient is near 0."""
    ours, theirs = jaxrl.load_result(actual), jaxrl.load_result(expected)
    assert len(ours.metrics) == len(theirs.metrics)
    for row, other in zip(ours.metrics, theirs.metrics, strict=True):
        assert row == pytest.approx(other, rel=1e-4, abs=1e-4)
    pairs = zip(*(jax.tree.leaves(x.policy()) for x in (ours, theirs)), strict=True)
    gaps = np.concatenate([np.abs(x - y).ravel() for x, y in pairs])
    assert gaps.mean() < 1e-6  # A step moves a weight by about 1e-3.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    first, second = in_pair(trained, folder, name="sft", folder=folder / "run", mesh=(2, 1))
    assert first == second
    return folder / "run"


@pytest.mark.slow
def test_two_processes_train_as_one_does_and_leave_files_for_one_device(unbroken, tmp_path):
    alone = train("sft", tmp_path / "alone")
    assert_close_runs(unbroken, alone.workdir)
    shared = jaxrl.load_result(unbroken)
    assert shared.runs[0].best == pytest.approx(alone.runs[0].best, abs=1e-4)
    for folder, best in ((unbroken, False), (unbroken / "best", True)):
        exported = llm.load_model(folder / "models/run_0").params
        assert_trees_equal(exported, shared.policy(best=best).params)
    name, embedding = "state.weights.params.embedding", shared.policy().params["embedding"]
    shards = (checkpoints(unbroken)[-1] / "state" / name).glob("0.*")
    assert {x.name for x in shards} == {"0.0", "0.1"}
    np.testing.assert_array_equal(saved_arrays(unbroken)[name], embedding)
    continued = shutil.copytree(unbroken, tmp_path / "continued")
    for folder in (continued, alone.workdir):
        train("sft", folder, iterations=4)
    assert_close_runs(continued, alone.workdir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "mesh"), [("grpo", 2, (2, 2)), ("lora", 1, (1, 2)), ("packed", 1, (2, 1))]
)
def test_two_processes_have_the_rewards_and_updates_of_one(name, devices, mesh, tmp_path):
    folder = tmp_path / "run"
    first, second = in_pair(trained, tmp_path, devices, name=name, folder=folder, mesh=mesh)
    assert first == second
    assert name == "packed" or "no route to the grader" in str(second[1])
    assert_close_runs(folder, train(name, tmp_path / "alone").workdir)


def start_and_wait(tmp_path):
    options = {"name": "sft", "folder": tmp_path / "run", "mesh": (2, 1)}
    processes = start_pair(trained, tmp_path, waits=True, **options)
    while not (tmp_path / "waiting").exists():
        assert all(process.poll() is None for process in processes), ends(processes)
        time.sleep(0.1)
    return processes, options


def assert_same_run(actual, expected):
    assert_trees_equal(saved_arrays(actual), saved_arrays(expected))
    for name in ("metrics.jsonl", "policies/run_0.npz", "best/policies/run_0.npz"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_run_continues_after_either_process_is_killed(victim, unbroken, tmp_path):
    processes, options = start_and_wait(tmp_path)
    processes[victim].kill()
    assert all(ends(processes)[0])
    assert [x.name for x in checkpoints(tmp_path / "run")] == ["1"]
    in_pair(trained, tmp_path, **options)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_a_damaged_shard_is_noticed(unbroken, tmp_path):
    processes, options = start_and_wait(tmp_path)
    processes[1].terminate()
    time.sleep(1)
    (tmp_path / "go on").touch()
    statuses, errors = ends(processes)
    assert statuses == [1, 143] and "Process 1 stopped" in errors[0]
    assert [x.name for x in checkpoints(tmp_path / "run")] == ["1", "2"]
    of_the_second = checkpoints(tmp_path / "run")[-1] / "state/state.weights.params.embedding/0.1"
    shutil.copy(of_the_second.with_name("0.0"), of_the_second)
    statuses, errors = ends(start_pair(trained, tmp_path, **options))
    assert statuses == [0, 0] and "is damaged" in errors[0]
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow(optimized=False)
def test_runs_that_began_in_one_batch_refuse_a_mesh_and_keep_their_config(tmp_path):
    trainer = llm.SFT(architecture=SMALL_MODEL, batch_size=4, eval_examples=2)
    task = llm.TextTask(ROWS[4:], ROWS[:4])
    options = {"seeds": [0, 1], "runs_at_once": 2, "workdir": tmp_path}
    jaxrl.train(trainer, task, iterations=1, **options)
    config = (tmp_path / "config.json").read_text()
    with pytest.raises(jaxrl.ConfigError, match="began together in a batch of 2"):
        jaxrl.train(trainer.replace(mesh=(1, 1)), task, iterations=2, **options)
    assert (tmp_path / "config.json").read_text() == config


def first_state():
    """The bytes that the runner counts, and those that the first device holds."""
    trainer = llm.SFT(architecture=SMALL_MODEL, mesh=(2, 2))
    task = llm.TextTask(ROWS[4:], ROWS[:4])
    batch = Batch(specs=Sweep.create(trainer, task, [0], {}).specs, width=1)
    made = trainer.init(jax.random.key(0), task).weights
    run = batch.program().init(*batch.inputs())
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(run))
    shares = [
        x.addressable_shards[0].data.size / x.size for x in jax.tree.leaves(made) if x.ndim > 1
    ]
    return batch.state_bytes(), held, sorted(set(shares))


@pytest.mark.slow
def test_the_first_state_is_made_in_shards_and_counted_for_each_device(tmp_path):
    for counted, held, shares in in_pair(first_state, tmp_path, devices=2):
        # The vocabulary is odd, so only `data` splits the embedding.
        assert (counted, shares) == (held, [1 / 4, 1 / 2])


def replies(mesh=None):
    mesh = mesh and sharding.make_mesh(tuple(mesh))
    models = [llm.load_model(LLAMA, mesh=mesh)]
    models.append(llm.load_model(LLAMA).shard(mesh) if mesh else models[0])
    prompts, tokenizer = [row["prompt"] for row in ROWS[:6]], llm.load_tokenizer(LLAMA)
    return [llm.generate(x, tokenizer, prompts, max_new_tokens=6, batch_size=4) for x in models]


@pytest.mark.slow
def test_two_processes_sample_as_one_does(tmp_path):
    assert in_pair(replies, tmp_path, devices=2, mesh=(2, 2)) == [replies()] * 2


@pytest.mark.slow
def test_the_commands_train_and_sample_on_two_processes_and_score_on_one(tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    training = "train", "--algo=sft", f"--model={LLAMA}", f"--data={data}", "--set=mesh=2,1"
    budget = "--set=batch_size=4", "--iterations=1", f"--workdir={tmp_path / 'run'}"
    sampling = "generate", f"--model={tmp_path / 'run/models/run_0'}", f"--data={data}"
    sampling += "--max_new_tokens=4", "--batch_size=4"
    for command in ((*training, *budget), (*sampling, "--mesh=1,2", f"--out={tmp_path}/a.jsonl")):
        statuses, errors = ends(start_both("-m", "jaxrl", *command))
        assert statuses == [0, 0], "\n".join(errors)
    assert cli.run([*sampling, f"--out={tmp_path}/b.jsonl"]) == 0
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()
    assert cli.run(["eval", str(tmp_path / "run"), "--json"]) == 0
    logged = jaxrl.load_result(tmp_path / "run").runs[0].final["eval/loss"]
    assert f"{logged:.6f}"[:5] in capsys.readouterr().out


@pytest.mark.parametrize("mesh", ["2", "0,1", "a,b", "64,64"])
def test_sampling_refuses_a_mesh_that_cannot_work(mesh, capsys):
    assert cli.run(["generate", f"--model={LLAMA}", "--prompt=a", f"--mesh={mesh}"]) == 2
    assert "mesh" in capsys.readouterr().err


@pytest.fixture
def two_hosts(monkeypatch):
    """Of four devices each, whose numbers alternate between them."""
    devices = [types.SimpleNamespace(id=x, process_index=x % 2) for x in range(8)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    return devices


def test_the_axis_model_stays_within_a_host(two_hosts):
    assert not sharding.spans_processes((2, 2)) and sharding.spans_processes((2, 4))
    order = sharding._of_all_processes((2, 4), two_hosts)
    assert [x.id for x in order] == [0, 2, 4, 6, 1, 3, 5, 7]
    with pytest.raises(jaxrl.ConfigError, match="size 2 of `model` must divide the 3 devices"):
        sharding._of_all_processes((3, 2), two_hosts[:6])


@pytest.mark.parametrize("mesh", [(3, 2), (4, 4)])
def test_a_mesh_over_hosts_has_all_their_devices(mesh, two_hosts):
    with pytest.raises(jaxrl.ConfigError, match="exactly the 8 of all 2 processes"):
        sharding.make_mesh(mesh)


def test_threads_that_sample_are_refused_on_several_hosts(two_hosts):
    gas = llm.GRPO(scheduler=llm.Asynchronous(clock="real"), mesh=(2, 4))
    with pytest.raises(jaxrl.ConfigError, match="clock=real, gas samples in threads"):
        gas.check(jaxrl.envs.make("Arithmetic"))
