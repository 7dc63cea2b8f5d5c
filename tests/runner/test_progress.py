"""What is shown while a sweep trains."""

import io
import logging
import re
import sys
import types

import numpy as np
import pytest
from absl import logging as absl_logging

from jaxrl.runner.run.callback import STOP
from jaxrl.runner.run.forecast import Forecast
from jaxrl.storage import array_files
from tests.runner.watched import train
from tests.toys import Walk

SWEEP = {"algorithm": Walk(), "sweep": {"learning_rate": [1, 100]}, "runs_at_once": 4}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def final_means(result):
    scores = np.array([run.final["eval/return"] for run in result.runs])
    return dict(zip((1.0, 100.0), scores.reshape(2, 2).mean(0), strict=True))


def test_a_log_file_has_a_line_for_each_configuration_with_the_time_left(capsys):
    result = train(None, 8, **SWEEP)
    log = capsys.readouterr().err
    for rate, mean in final_means(result).items():
        line = f"step 80: eval/return {mean:.5g} (learning_rate={rate}, seeds 0-1); 100% done\n"
        assert line in log
    assert len(re.findall(r"step 60: .*; 75% done, \d\d:\d\d left\n", log)) == 2


def test_a_bar_shows_the_best_configuration_and_the_time_left(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    rate, mean = max(final_means(train(None, 8, **SWEEP)).items(), key=lambda x: x[1])
    frames = terminal.getvalue().split("\r")
    assert f"eval/return {mean:.5g} (learning_rate={rate}, seeds 0-1), best of 2" in frames[-1]
    assert "100%" in frames[-1] and re.search(r"\d\d:\d\d left", frames[-4] + frames[-3])


def test_steps_that_stopped_runs_will_not_take_are_not_waited_for(capsys):
    train(None, 1000, callback=lambda row: STOP if row["step"] else None)
    assert capsys.readouterr().err.endswith("100% done\n")


def test_a_mean_says_how_many_of_its_seeds_diverged(capsys):
    class Unlucky(Walk):
        def failure(self, logged):
            return "Negative." if logged["eval/return"] < 0 else None

    runs = train(None, 2, algorithm=Unlucky(), seeds=range(8), runs_at_once=8).runs
    lost = sum(run.status == "diverged" for run in runs)
    assert f"without {lost} that diverged" in capsys.readouterr().err


def job(index, iteration=0, program="a"):
    spec = types.SimpleNamespace(program_key=program)
    return types.SimpleNamespace(
        index=index,
        is_finished=False,
        batch=types.SimpleNamespace(specs=[spec]),
        schedule=types.SimpleNamespace(iterations=100),
        progress=types.SimpleNamespace(iteration=iteration),
        total_steps=lambda iterations: 10 * iterations,
    )


def chunks(forecast, now, job, seconds):
    for duration in seconds:
        now[0] += duration
        job.progress.iteration += 1
        forecast.note(job)


def test_compiling_and_continued_steps_do_not_count_in_the_pace():
    now, continued = [500.0], job(0, iteration=60)
    forecast = Forecast([continued], lambda: now[0])
    chunks(forecast, now, continued, [300])
    assert forecast.seconds_left(1) is None
    chunks(forecast, now, continued, [2])
    assert forecast.seconds_left(1) == pytest.approx(38 * 2)
    chunks(forecast, now, continued, [300, 2, 2, 2, 2, 2])  # A new shape was compiled.
    assert forecast.seconds_left(1) == pytest.approx(32 * 2)


def test_waiting_batches_take_turns_at_the_pace_of_their_own_program():
    now, jobs = [0.0], [job(0), job(1, program="b"), job(2, program="b"), job(3)]
    forecast = Forecast(jobs, lambda: now[0])
    chunks(forecast, now, jobs[0], [1] * 10)
    chunks(forecast, now, jobs[1], [3] * 10)
    # One core takes 90 and then 300 seconds, and the other 270 and then 100.
    assert forecast.seconds_left(2) == pytest.approx(390)


def test_orbax_keeps_only_its_warnings_in_a_scripts_log(caplog, monkeypatch, tmp_path):
    write = array_files._write

    async def write_and_log(value, info):
        absl_logging.info("The user's, during a save.")
        logger = logging.getLogger("absl")
        where = array_files.ocp.__file__
        logger.handle(logger.makeRecord("absl", logging.WARNING, where, 1, "Orbax's.", (), None))
        await write(value, info)

    monkeypatch.setattr(array_files, "_write", write_and_log)
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.INFO, "absl")
    for iterations in (2, 4):
        train(tmp_path, iterations)
    messages = {record.getMessage() for record in caplog.records if record.name == "absl"}
    assert messages == {"The user's, during a save.", "Orbax's."}
    caplog.clear()
    array_files.ocp.PyTreeCheckpointer().save(tmp_path / "the user's own", {"x": np.ones(1)})
    assert any(record.levelno == logging.INFO for record in caplog.records)
