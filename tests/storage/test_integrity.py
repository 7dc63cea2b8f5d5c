"""No edit, cut or loss of a run's files passes unnoticed, and training destroys no result."""

import json
import os
import shutil
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.core import files
from jaxrl.experiments import cli
from jaxrl.experiments.papers.cvar import reproduction as cvar
from jaxrl.runner.run.loop import Loop
from jaxrl.storage import manifest
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from tests.helpers import assert_trees_equal, checkpoints, read_json, snapshot
from tests.promises import stored
from tests.toys import Clock, Constant, Nothing, Walk

PROBLEM = Nothing()
DEFAULTS = {"algorithm": Walk(), "problem": PROBLEM, "seeds": [0, 1], "eval_every": 2}


class Exported(Constant):
    def _export(self, folder):
        folder.mkdir(parents=True)
        (folder / "weights").write_text(str(float(self.action.sum())))


class Talk(Walk):
    """Leaves all that a language run or a game does: samples, snapshots and a model."""

    name: ClassVar[str] = "talk"

    def evaluate(self, key, problem, state):
        snapshots = {"eval/position": jaxrl.core.metrics.Snapshot(array=state["position"])}
        return super().evaluate(key, problem, state) | snapshots

    def samples(self, problem, snapshots):
        return [{"reply": str(x)} for x in snapshots["eval/position"][:2]]

    def policy(self, state):
        return Exported(action=state["position"])


def train(workdir, iterations, **changes):
    options = DEFAULTS | {"algorithm": Talk(), "runs_at_once": 4} | changes
    return jaxrl.train(**options, iterations=iterations, workdir=workdir)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with mock.patch.object(Loop, "_is_time_to_save", lambda loop, logged, unsaved: logged):
        return train(tmp_path_factory.mktemp("original"), 4)


@pytest.fixture
def run(original, tmp_path):
    """Has checkpoints at iterations 2 and 4."""
    return shutil.copytree(original.workdir, tmp_path / "run")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("jaxrl.storage.result._PAUSES_BEFORE_READING_AGAIN", (0, 0))


def edit(path, change):
    change(document := read_json(path))
    path.write_text(json.dumps(document))


def stop_at(iteration):
    """As a crash right after that checkpoint would."""
    save = Loop._save

    def save_and_stop(loop, job, trainer):
        save(loop, job, trainer)
        if job.progress.iteration == iteration:
            raise SystemExit

    eager = {"_is_time_to_save": lambda loop, logged, unsaved: logged, "_save": save_and_stop}
    return mock.patch.multiple(Loop, **eager)


def exported(workdir, run=0):
    return float((workdir / f"models/run_{run}/weights").read_text())


def flatter(document):
    document["progress"]["rows"][-1]["eval/return"] = 1000.0


@pytest.mark.parametrize("removed", [[], ["file"], ["entry"], ["file", "entry"]])
def test_a_changed_number_in_a_checkpoint_is_not_believed(removed, run, original):
    newest = checkpoints(run)[-1]
    edit(newest / "progress.json", flatter)
    if "file" in removed:
        (newest / "progress.crc32").unlink()
    if "entry" in removed:
        edit(newest / "progress.json", lambda x: x["checksums"].pop("progress.crc32"))
    (run / "metrics.jsonl").unlink()  # Which would show the change too.
    assert Checkpoints(newest.parent).progress_at(4) is None
    assert train(run, 4).runs == original.runs


def test_a_checkpoint_under_another_name_or_batch_is_not_believed(run, tmp_path):
    checkpoints(run)[-1].rename(run / "checkpoints/batch_0/6")
    assert Checkpoints(run / "checkpoints/batch_0").latest_progress().iteration == 2
    other = train(tmp_path / "other", 4, seeds=[5, 6]).workdir
    shutil.copytree(other / "checkpoints", run / "checkpoints", dirs_exist_ok=True)
    with pytest.raises(jaxrl.StorageError, match="checkpoints of other runs"):
        train(run, 8)


def test_a_damaged_checkpoint_is_not_the_spare_one_and_lowers_no_budget(run):
    edit(checkpoints(run)[-1] / "progress.json", flatter)
    with pytest.raises(jaxrl.ConfigError, match="already taken 40 steps"):
        train(run, 2)
    train(run, 6, eval_every=6)
    assert [path.name for path in checkpoints(run)] == ["2", "6"]


@pytest.mark.parametrize("keeps_checksum", [True, False])
def test_an_edited_summary_is_refused_and_rebuilt(keeps_checksum, run, original):
    edit(run / "summary.json", lambda x: x["timing"].update(steps_per_second=1e9))
    if not keeps_checksum:
        edit(run / "summary.json", lambda x: x.pop("checksum"))
    with pytest.raises(jaxrl.StorageError, match=r"summary\.json has been changed"):
        jaxrl.load_result(run)
    train(run, 4)
    assert jaxrl.load_result(run).timing == original.timing


def test_an_edited_config_neither_relabels_a_run_nor_lets_other_settings_continue_it(run):
    edit(run / "config.json", lambda x: x["algorithm"].update(learning_rate=2.0))
    before = snapshot(run)
    for use in (jaxrl.load_result, lambda x: train(x, 8, algorithm=Talk(learning_rate=2))):
        with pytest.raises(jaxrl.StorageError, match=r"config\.json has been changed"):
            use(run)
    assert snapshot(run) == before


CUTS = {
    "to 40%": lambda lines: ["".join(lines)[: len("".join(lines)) * 2 // 5]],
    "emptied": lambda lines: [],
    "without the last line": lambda lines: lines[:-1],
    "within the last line": lambda lines: [*lines[:-1], lines[-1][:-5]],
    "without the first line": lambda lines: lines[1:],
    "without a line within": lambda lines: [*lines[:2], *lines[3:]],
    "with a line doubled": lambda lines: [*lines, lines[-1]],
    "with a number changed": lambda lines: [*lines[:2], lines[2].replace("0", "1"), *lines[3:]],
}


def cut(path, how):
    path.write_text("".join(CUTS[how](path.read_text().splitlines(keepends=True))))


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
@pytest.mark.parametrize("how", [*CUTS, "deleted"])
def test_a_log_that_is_not_whole_is_refused_and_rebuilt(name, how, run, original):
    (run / name).unlink() if how == "deleted" else cut(run / name, how)
    (run / "checkpoints").rename(run / "elsewhere")
    with pytest.raises(jaxrl.StorageError, match=name):
        jaxrl.load_result(run)
    (run / "elsewhere").rename(run / "checkpoints")
    train(run, 4)
    assert (run / name).read_bytes() == (original.workdir / name).read_bytes()


def of_the_release(name, folder):
    stored.unpack(stored.archives()[f"format_1/{name}"], folder)
    return folder / "run"


@pytest.mark.parametrize("has_checkpoints", [True, False])
@pytest.mark.parametrize("how", CUTS)
def test_the_logs_of_the_release_are_checked_too(how, has_checkpoints, tmp_path):
    run = of_the_release("ppo_sweep", tmp_path)
    if not has_checkpoints:
        shutil.rmtree(run / "checkpoints")
    jaxrl.load_result(run)
    cut(run / "metrics.jsonl", how)
    with pytest.raises(jaxrl.StorageError, match=r"metrics\.jsonl"):
        jaxrl.load_result(run)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_so_are_its_samples_and_its_summary(has_checkpoints, tmp_path):
    run = of_the_release("grpo", tmp_path)
    if not has_checkpoints:
        shutil.rmtree(run / "checkpoints")
    cut(run / "samples.jsonl", "to 40%")
    with pytest.raises(jaxrl.StorageError, match=r"samples\.jsonl"):
        jaxrl.load_result(run)
    edit(run / "summary.json", lambda x: x["runs"][0]["final"].update({"eval/reward": 7}))
    with pytest.raises(jaxrl.StorageError, match="disagree on the end of run 0"):
        jaxrl.load_result(run)


def test_a_changed_number_in_a_checkpoint_of_the_release_is_found_by_its_log(tmp_path):
    directory = RunDirectory(of_the_release("fictitious_play", tmp_path))
    saved, newest = directory.checkpoints(0), checkpoints(directory.path)[-1]
    contradicts = History(directory).contradicts
    assert saved.latest_progress(contradicts).iteration == int(newest.name)
    edit(newest / "progress.json", flatter)
    earlier = saved.latest_progress(contradicts)
    assert earlier is None or earlier.iteration < int(newest.name)


def test_a_run_can_be_read_at_every_moment_of_its_extension(run, monkeypatch):
    seen = set()

    def then_read(function):
        def wrapped(*arguments):
            function(*arguments)
            result = jaxrl.load_result(run)
            seen.add((result.runs[0].status, result.runs[0].steps, result.metrics[-1]["step"]))

        return wrapped

    for name in ("append", "write_atomically"):
        monkeypatch.setattr(files, name, then_read(getattr(files, name)))
    monkeypatch.setattr(jaxrl.core.hardware, "workers", lambda: jaxrl.core.hardware.devices()[:1])
    train(run, 8, seeds=range(3))
    assert {("ok", 40, 40), ("unfinished", 40, 60), ("ok", 80, 80)} <= seen


def test_a_reader_that_an_extension_overtakes_reads_again(run, monkeypatch):
    read_rows = manifest.read_rows

    def extend_first(*arguments, **options):
        monkeypatch.setattr(manifest, "read_rows", read_rows)
        train(run, 8)
        return read_rows(*arguments, **options)

    monkeypatch.setattr(manifest, "read_rows", extend_first)
    assert [one.steps for one in jaxrl.load_result(run).runs] == [80, 80]


def test_a_policy_or_snapshot_that_the_scores_do_not_belong_to_is_refused(run, original):
    for kind in ("policies", "snapshots"):
        shutil.copy(run / kind / "run_1.npz", run / kind / "run_0.npz")
    result = jaxrl.load_result(run)
    for read in (result.policy, lambda: result.snapshot("eval/position")):
        with pytest.raises(jaxrl.StorageError, match="not what run 0 left after 40 steps"):
            read()
    train(run, 4)
    assert result.snapshot("eval/position").sum() == result.policy().action.sum()
    train(run, 8)
    with pytest.raises(jaxrl.StorageError, match="load its result again"):
        result.policy()


@pytest.mark.parametrize("left", ["policies", "models", "snapshots", "metrics.jsonl"])
def test_whatever_remains_of_a_run_is_not_overwritten(left, run):
    for path in run.iterdir():
        if path.name not in (left, "config.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = snapshot(run)
    with pytest.raises(jaxrl.StorageError, match="no whole checkpoint"):
        train(run, 2)
    with pytest.raises(jaxrl.ConfigError, match="other settings"):
        train(run, 2, algorithm=Talk(learning_rate=2))
    assert snapshot(run) == before


def test_a_directory_in_which_nothing_was_saved_takes_other_settings(tmp_path):
    with mock.patch.object(Loop, "run", side_effect=SystemExit), pytest.raises(SystemExit):
        train(tmp_path, 4)
    assert train(tmp_path, 4, algorithm=Talk(learning_rate=2)).runs[0].status == "ok"


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_model_stays_until_its_successor_is_in_its_place(can_swap, run, monkeypatch):
    old, rename = exported(run), os.rename

    def refuse_new_models(source, target):
        if "run_0.partial" in str(source):
            raise OSError(5, "Input/output error")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", refuse_new_models)
        if can_swap:
            patch.setattr("jaxrl.storage.artifacts._ORIGIN_FILE", "weights/cannot be written")
        else:
            patch.setattr(files, "_exchange", lambda *names: False)
        with pytest.raises(jaxrl.StorageError):
            train(run, 8)
    assert exported(run) == old and len(list((run / "models").iterdir())) == 2
    result = train(run, 8)
    assert exported(run) == pytest.approx(result.runs[0].final["eval/return"]) != old


def test_a_run_that_ends_where_it_was_stopped_gets_the_model_of_that_budget(run):
    old = exported(run)
    with stop_at(6), pytest.raises(SystemExit):
        train(run, 8)
    assert exported(run) == old and read_json(run / "models/run_0/jaxrl_run.json")["step"] == 40
    assert train(run, 6).runs[0].final["eval/return"] == pytest.approx(exported(run)) != old


@pytest.mark.slow
def test_a_language_run_of_the_release_keeps_its_model_until_the_next_exists(tmp_path):
    weights = (run := of_the_release("sft", tmp_path)) / "models/run_0/model.safetensors"
    command, old = read_json(tmp_path / "expected.json")["continuation"], weights.read_bytes()
    failing = mock.patch("safetensors.numpy.save_file", side_effect=OSError(28, "No space left"))
    with stored.working_in(tmp_path):
        for _ in range(2):
            with failing:
                assert cli.run(command) == 1 and weights.read_bytes() == old
        assert cli.run(command) == 0
    model, policy = jaxrl.llm.load_model(weights.parent), jaxrl.load_result(run).policy()
    assert_trees_equal(model.params, policy.params)


def test_a_lost_model_is_rebuilt_and_the_others_are_left_alone(run):
    old = exported(run)
    shutil.rmtree(run / "models/run_0")
    (run / "models/run_1/README.md").write_text("Mine.")
    train(run, 4)
    assert exported(run) == old and (run / "models/run_1/README.md").exists()


def test_what_a_run_left_before_it_diverged_is_set_aside(tmp_path):
    sweep = {"seeds": [0], "sweep": {"break_at": [4, 1e9]}}
    score = train(tmp_path, 4, **sweep).runs[0].final["eval/return"]
    result = train(tmp_path, 12, **sweep, eval_every=12)
    assert [one.status for one in result.runs] == ["diverged", "ok"]
    assert {path.stem for path in tmp_path.glob("*/run_*")} == {"run_1"}
    assert exported(tmp_path / "diverged") == pytest.approx(score)
    policy = jaxrl.load_policy(tmp_path / "diverged/policies/run_0.npz")
    assert policy.action.sum() == pytest.approx(score)


def test_a_checkpoint_that_is_saved_anew_is_never_absent(tmp_path, monkeypatch):
    """A run that was stopped between logging points, and whose budget then ends there."""
    train(tmp_path, 1)
    saved, remove = Checkpoints(tmp_path / "checkpoints/batch_0"), shutil.rmtree

    def remove_and_look(*arguments, **options):
        remove(*arguments, **options)
        assert saved.latest_progress().iteration == 1

    monkeypatch.setattr(shutil, "rmtree", remove_and_look)
    saved.save({"position": np.zeros(3)}, saved.progress_at(1), last_whole=1)


def test_tensorboard_keeps_up_without_its_flag_and_others_events_stay(tmp_path):
    train(tmp_path / "a", 4, tensorboard=True)
    (own := tmp_path / "a/tensorboard/run_0/events.out.tfevents.mine").write_text("Mine.")
    train(tmp_path / "a", 8)
    train(tmp_path / "b", 8, tensorboard=True)
    ours = [tmp_path / x / "tensorboard/run_0/events.out.tfevents.jaxrl" for x in "ab"]
    assert own.exists() and ours[0].read_bytes() == ours[1].read_bytes()


@pytest.mark.parametrize("name", ["policies/run_0.npz", "config.json", "models/run_0/weights"])
def test_an_output_takes_the_place_of_no_file_of_a_run(name, run, capsys):
    before = snapshot(run)
    with pytest.raises(jaxrl.StorageError, match="belongs to the run"):
        jaxrl.export_policy(jaxrl.load_result(run).policy(), Clock(), run / name)
    assert cli.run(["bench", "cvar", "--quick", f"--out={run / name}"]) == 1
    assert "belongs to the run" in capsys.readouterr().err and snapshot(run) == before


def test_a_benchmark_that_could_not_be_stored_does_not_start(run, capsys):
    assert cli.run(["bench", "cvar", f"--out={run / 'config.json/out.json'}"]) == 1
    assert "Could not write" in capsys.readouterr().err


def test_a_reproduction_keeps_no_table_of_earlier_results(tmp_path, monkeypatch):
    command = ["reproduce", "cvar", "--scale=smoke", f"--workdir={tmp_path}"]
    monkeypatch.setattr(cvar, "measure", lambda options: {})
    monkeypatch.setattr(cvar, "tables", lambda results: "Old.")
    monkeypatch.setattr(cvar, "figure", mock.Mock())
    assert cli.run(command) == 0
    monkeypatch.setattr(cvar, "tables", mock.Mock(side_effect=KeyboardInterrupt))
    assert cli.run(command) == 130
    assert {x.name for x in tmp_path.glob("[a-z]*")} == {"reproduction.json", "results.json"}
