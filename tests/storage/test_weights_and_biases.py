"""Offline, with error reports and telemetry off, so that nothing contacts a host."""

import dataclasses
import importlib.machinery
import json
import types
from unittest import mock

import pytest

import jaxrl
from jaxrl.runner.run.callback import STOP
from tests.runner.watched import rows_of, train
from tests.toys import Nothing, Walk

_FILE_HEADER, _CHUNK_HEADER, _BLOCK = 7, 7, 32768


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        yield (module := pytest.importorskip("wandb"))
        module.teardown()


@dataclasses.dataclass
class Logged:
    run: object = None
    rows: list = dataclasses.field(default_factory=list)
    summary: dict = dataclasses.field(default_factory=dict)


def records(path):
    """A file of W&B is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), _FILE_HEADER, b""
    while at + _CHUNK_HEADER <= len(data):
        if (room := _BLOCK - at % _BLOCK) < _CHUNK_HEADER:
            at += room
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        at += _CHUNK_HEADER + size
        pending += data[at - size : at]
        if kind in (1, 4):  # Whole, or the last part.
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


def read(workdir):
    """By id, what all of a run's folders hold."""
    found = {}
    for path in sorted(
        workdir.glob("wandb/offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime
    ):
        logged = found.setdefault(path.stem.removeprefix("run-"), Logged())
        for record in records(path):
            if record.HasField("run"):
                logged.run = record.run
            elif record.HasField("history"):
                logged.rows.append(as_dict(record.history.item))
            elif record.HasField("summary"):
                logged.summary |= as_dict(record.summary.update)
    return sorted(found.values(), key=lambda x: as_dict(x.run.config.update)["run"])


def assert_same_rows(logged, rows):
    ours = [{k: x for k, x in row.items() if k not in ("run", "seed", "step")} for row in rows]
    assert [{k: x for k, x in row.items() if k[0] != "_"} for row in logged.rows] == ours
    assert [row["_step"] for row in logged.rows] == [row["step"] for row in rows]


@pytest.mark.slow
def test_each_run_is_a_wandb_run_in_its_configurations_group_and_continues(tmp_path):
    options = {"sweep": {"learning_rate": [1, 2]}, "keep_best": True, "runs_at_once": 4}
    stop = {"callback": lambda row: STOP if (row["run"], row["step"]) == (3, 20) else None}
    train(tmp_path, 4, wandb="team/walks", **options, **stop)
    train(tmp_path, 6, **options)
    for _ in range(2):
        result = train(tmp_path, 8, wandb="team/walks", **options)
    found = read(tmp_path)
    for logged, run in zip(found, result.runs, strict=True):
        assert_same_rows(logged, rows_of(result, run.run))
        config = as_dict(logged.run.config.update)
        assert (logged.run.entity, logged.run.project) == ("team", "walks")
        assert (config["seed"], config["overrides"]) == (run.seed, run.overrides)
        assert config["algorithm"]["learning_rate"] == run.overrides["learning_rate"]
        assert logged.summary["status"] == ("stopped" if run.run == 3 else "ok")
        assert logged.summary["eval/return"] == run.final["eval/return"]
        assert logged.summary["best/eval/return"] == run.best["eval/return"]
    groups = [logged.run.run_group for logged in found]
    assert groups[:2] == groups[2:] and groups[0].startswith("noisy Nothing learning_rate=1.0")
    assert groups[0] != groups[1]


class Remote(Nothing):
    def describe(self):
        return {"name": "Remote", "api_key": "hunter2", "url": "https://me:hunter2@judge.invalid"}


def test_other_sweeps_get_other_ids_and_groups_and_no_credential_is_logged(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--password=hunter2"])
    for name, algorithm in {"a": Walk(), "b": Walk(learning_rate=2)}.items():
        jaxrl.train(
            algorithm,
            Remote(),
            iterations=1,
            workdir=tmp_path / name,
            wandb="walks",
            callback=lambda row: print("hunter2"),
        )
    (first,), (second,) = read(tmp_path / "a"), read(tmp_path / "b")
    assert first.run.run_id != second.run.run_id and first.run.run_group != second.run.run_group
    assert len(first.rows) == 2
    assert as_dict(first.run.config.update)["env"]["url"] == "https://judge.invalid"
    uploads = [*tmp_path.glob("a/wandb/offline-*/*.wandb"), *tmp_path.glob("a/wandb/*/files/*")]
    assert not any(b"hunter2" in path.read_bytes() for path in uploads)


def test_a_fine_tuned_run_is_not_in_the_group_of_one_from_scratch(tmp_path):
    old = train(tmp_path / "old", 2, seeds=[0], wandb="walks")
    train(tmp_path / "new", 2, seeds=[0], wandb="walks", init_from=old)
    (first,), (second,) = read(tmp_path / "old"), read(tmp_path / "new")
    assert second.run.run_group.startswith("noisy fine-tuned Nothing")
    assert first.run.run_group[-8:] != second.run.run_group[-8:]
    assert as_dict(second.run.config.update)["init_from"]["source"] == str(old.workdir)


def test_training_outlasts_a_failure_of_wandb_which_then_catches_up(wandb, tmp_path, caplog):
    with mock.patch.object(wandb, "init", side_effect=wandb.Error("No service.")):
        assert train(tmp_path, 4, seeds=[0], wandb="walks").runs[0].status == "ok"
    assert caplog.text.count("Training goes on without Weights & Biases") == 1
    result = train(tmp_path, 4, seeds=[0], wandb="walks")
    assert_same_rows(*read(tmp_path), result.metrics)


def test_a_run_that_is_interrupted_is_closed(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 8, seeds=[0], wandb="walks", callback=lambda row: 1 / (row["step"] - 40))
    (logged,) = read(tmp_path)
    assert (logged.summary["status"], logged.rows[-1]["_step"]) == ("unfinished", 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wandb": True}, "must name a project"),
        ({"wandb": ""}, "must name a project"),
        ({"wandb": "a/b/c"}, "must name a project"),
        ({"wandb": "walks", "seeds": range(257)}, "257 runs, and wandb takes at most 256"),
    ],
)
def test_bad_uses_are_refused(arguments, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        train(None, 2, **arguments)


@pytest.mark.parametrize("spec", [None, importlib.machinery.ModuleSpec("wandb", None)])
def test_a_missing_package_is_named_even_beside_a_folder_of_its_logs(spec, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: spec)
    with pytest.raises(jaxrl.ConfigError, match="pip install wandb"):
        train(None, 2, wandb="walks")


def test_a_missing_key_is_refused_before_compiling(capsys):
    fake = mock.Mock(Error=KeyError, **{"login.side_effect": KeyError("No key.")})
    fake.setup().settings = types.SimpleNamespace(mode="online")
    fake.__spec__ = types.SimpleNamespace(origin="fake")
    with mock.patch.dict("sys.modules", wandb=fake), pytest.raises(jaxrl.ConfigError, match="key"):
        train(None, 2, wandb="walks")
    assert "Compiling" not in capsys.readouterr().err
