"""`python -m tests.promises.write` stores a run of each command that has none in this format.

It never replaces an archive, since that is the record of what an earlier jaxrl wrote.
"""

import contextlib
import io
import json
import signal
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from orbax.checkpoint._src.path import async_path

import jaxrl
from jaxrl import llm
from jaxrl.core import files
from jaxrl.experiments import cli
from jaxrl.storage.directory import RunDirectory
from tests.promises import stored
from tests.promises.commands import COMMANDS, DATA_FILE, GENERATOR, ROWS, STOPS

_FLAGS = ("--workdir=run", "--eval_every=3")
_STORED_ITERATIONS, _ALL_ITERATIONS, _INPUTS = 3, 6, 6
_INTERRUPTED = 130


def write(name, archive):
    command = [*COMMANDS[name], *_FLAGS]
    longer = [*command, f"--iterations={_ALL_ITERATIONS}"]
    command = longer if name in STOPS else [*command, f"--iterations={_STORED_ITERATIONS}"]
    with tempfile.TemporaryDirectory() as folder, stored.working_in(folder), _unplaced(folder):
        _write_its_files({flag.rpartition("=")[2] for flag in command})
        with (
            mock.patch.object(jaxrl, "train", wraps=jaxrl.train) as spy,
            ctrl_c_at(STOPS.get(name)),
        ):
            assert cli.run(command) == (_INTERRUPTED if name in STOPS else 0)
        algorithm, problem = (spy.call_args.kwargs[x] for x in ("algorithm", "problem"))
        state = jax.eval_shape(lambda: algorithm.pinned().init(jax.random.key(0), problem))
        policy = jaxrl.load_result("run").policy()
        inputs = _inputs(policy, problem)
        expected = {
            "command": command,
            "continuation": longer,
            "classes": sorted(stored.classes_in([state, policy])),
            "inputs": inputs,
            "contents": stored.contents("run"),
            "behaviour": stored.behaviour("run", inputs),
        }
        kept = {path: path.read_bytes() for path in sorted(Path().rglob("*")) if path.is_file()}
        assert cli.run(longer) == 0
        expected["continued"] = {
            "contents": stored.contents("run"),
            "behaviour": stored.behaviour("run", inputs),
        }
        kept[Path("expected.json")] = json.dumps(expected).encode()
        for path, content in kept.items():
            for place in (folder, Path(jaxrl.__file__).parents[1], stored.FOLDER.parent):
                assert str(place).encode() not in content, f"{path} names {place}."
    _pack(kept, archive)


def _write_its_files(names):
    if DATA_FILE in names:
        Path(DATA_FILE).write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    if stored.VALUE_MODEL in names:
        records = [{row["prompt"]: float(row["level"] > least) for row in ROWS} for least in (0, 1)]
        fitted = llm.ValueModel.fit(stored.HUB_MODEL, records, updates=4, context_size=8)
        fitted.save(stored.VALUE_MODEL)
    if GENERATOR in names:  # An untrained one writes no valid context, and so learns nothing.
        rows = [{"prompt": x["prompt"], "completion": f"{i}|{i}"} for x in ROWS for i in range(3)]
        sizes = llm.Architecture(hidden_size=8, mlp_size=8, num_layers=1, num_heads=2)
        sft = jaxrl.SFT(architecture=sizes, learning_rate=0.03)
        policy = jaxrl.train(sft, llm.TextTask(rows), iterations=200, eval_every=200).policy()
        llm.save_model(GENERATOR, policy.model, policy.tokenizer)


def _pack(contents, archive):
    """With no owners and no times."""
    with tarfile.open(archive, "x:xz") as tar:
        for path, content in sorted(contents.items(), key=lambda item: len(item[0].parts)):
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def _unplaced(folder):
    """Orbax leaves a note of where it wrote, which nothing reads but the checksum."""
    write_text = async_path.write_text

    def without_folder(path, text, *arguments, **options):
        return write_text(path, text.replace(f"{folder}/", ""), *arguments, **options)

    return mock.patch.object(async_path, "write_text", without_folder)


@contextlib.contextmanager
def ctrl_c_at(when):
    """As soon as a row with these values is logged."""
    append = RunDirectory.append_metrics

    def append_and_stop(directory, rows):
        append(directory, rows)
        if when and any(when.items() <= row.items() for row in rows):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with mock.patch.object(RunDirectory, "append_metrics", append_and_stop):
        yield


def _inputs(policy, problem):
    rng = np.random.default_rng(0)
    if isinstance(policy, llm.LanguagePolicy):
        return None
    if isinstance(problem, jaxrl.mean_field.MeanFieldGame):
        values = rng.random((_INPUTS, getattr(policy, "observation_size", 0)), np.float32)
    elif isinstance(problem, jaxrl.envs.TabularMDP):
        values = rng.integers(0, problem.num_states, _INPUTS, np.int32)
    elif "pixels" in problem.describe():  # Its first frames are all alike.
        shape = jax.eval_shape(problem.reset, jax.random.key(0))[1].shape
        values = rng.integers(0, 256, (_INPUTS, *shape), np.uint8)
    else:
        keys = jax.random.split(jax.random.key(0), _INPUTS)
        values = np.asarray(jax.jit(jax.vmap(lambda key: problem.reset(key)[1]))(keys))
    return {"values": values.tolist(), "dtype": values.dtype.name}


if __name__ == "__main__":
    for name in sys.argv[1:] or COMMANDS:
        archive = stored.FOLDER / f"format_{files.FORMAT_VERSION}" / f"{name}{stored.SUFFIX}"
        if not archive.exists():
            archive.parent.mkdir(exist_ok=True)
            write(name, archive)
            jax.clear_caches()
