"""`jaxrl bench banking77`: SFT with its defaults on the training file, scored on the test file."""

import subprocess
import sys
import tempfile
import time
from typing import Any, cast

import jaxrl
from jaxrl import envs, llm
from jaxrl.experiments.benchmarks import Options, public_data
from jaxrl.experiments.comparison.tables import table_of

TASKS = ALLOWED_TASKS = ("BANKING77",)
_LONGEST_LABEL = 24


def measure(options: Options) -> dict[str, Any]:
    """Times the guide's whole command, with all its compilation."""
    (name,) = options.tasks
    train, test = (public_data.path_of(options, name, x) for x in ("train", "test"))
    columns = public_data.COLUMNS[name]
    flags = [f"--model={public_data.MODEL}", f"--data={train}", "--compilation_cache=none"]
    flags += [f"--set={option}={column}" for option, column in columns.items()]
    flags += ["--iterations=1", "--set=eval_examples=2"] if options.quick else []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxrl", "train", "--algo=sft", f"--workdir={folder}"]
        began = time.perf_counter()
        subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
        seconds, result = time.perf_counter() - began, jaxrl.load_result(folder)
        scores = llm.score_model(
            cast(llm.LanguagePolicy, result.policy()),
            envs.make("Data", path=test, **columns),
            whole=True,
            max_new_tokens=_LONGEST_LABEL,
            trained_on=envs.make("Data", path=train, **columns),
        )
    print(scores, file=sys.stderr)
    (run,), accuracy = result.runs, scores.estimates()["accuracy"]
    steps, validation = result.curve("eval/accuracy")
    return {
        "files": public_data.describe_files(train, test),
        "algorithm": result.config["algorithm"],
        "seed": run.seed,
        "steps": run.steps,
        "seconds": seconds,
        "validation": {"steps": steps.tolist(), "accuracy": validation.tolist()},
        "test": {"accuracy": accuracy.value, "low": accuracy.low, "high": accuracy.high},
        "is_right": "".join("1" if x.scores["accuracy"][0] else "0" for x in scores.prompts),
    }


def tables(results: dict[str, Any]) -> str:
    """One row."""
    accuracy = "{accuracy:.1%} ({low:.1%} to {high:.1%})".format(**results["test"])
    row = {
        "Examples learned": f"{results['steps']:,}",
        "Minutes": f"{results['seconds'] / 60:.1f}",
        "Test rows": f"{len(results['is_right']):,}",
        "Accuracy (95% interval)": accuracy,
    }
    return table_of([row])
