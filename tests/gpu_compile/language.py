"""The program of `.ci/check-gpu-compile --language`, which alone should start it."""

import importlib.metadata
import json
import sys
import tempfile
from pathlib import Path

from jaxrl.experiments.comparison.results import write
from tests.gpu_compile import check, language_cases
from tests.gpu_compile.cards import absent_cards
from tests.gpu_compile.flags import parse
from tests.gpu_compile.language_cases import CASES
from tests.gpu_compile.language_programs import Step

_MOST_CARDS = 8


def measure(case, devices):
    with tempfile.TemporaryDirectory() as folder:
        trainer, task = case.build(Path(folder))
        result = {"lora_rank": trainer.lora_rank, **language_cases.planned(trainer, task)}
        step = Step(trainer, task, devices, lambda x: x.compile(check.QUICK_KERNELS))
        return result | {"compiled": step.measure(), "jax": importlib.metadata.version("jax")}


def main():
    flags, names = parse("--language", "job", "grpo-*", CASES, language_cases.STORED)
    stored = json.loads(flags.out.read_text())["jobs"] if flags.out.exists() else {}
    devices, faults = absent_cards(_MOST_CARDS), []
    print(language_cases.HEADER)
    with check.tracing_as("gpu"):
        for name in names:
            stored[name] = result = measure(CASES[name], devices)
            jobs = {name: stored[name] for name in CASES if name in stored}
            write(flags.out, {"card": check.CARD, "jobs": jobs})
            print(language_cases.row(name, result), flush=True)
            faults += [f"{name}: {x}" for x in language_cases.faults(result)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
