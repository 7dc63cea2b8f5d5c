"""Language jobs at the sizes of real models, and what their stored results must show."""

import dataclasses
import json
import shutil
from unittest import mock

from jaxrl import envs, llm
from jaxrl.core import hardware
from jaxrl.experiments import preset
from jaxrl.experiments.papers.grpo import reproduction
from jaxrl.llm.models import hub_config, sharding
from tests.gpu_compile import check
from tests.helpers import ROOT
from tests.llm.helpers import CHECKPOINTS

STORED = ROOT / "tests/gpu_compile/language.json"
MOST_EXCESS = 1.3

_QWEN = {"num_layers": 28, "qkv_bias": True, "max_length": 32_768, "rotary_base": 1e6}
_PAPERS = llm.Architecture(
    vocab_size=32_000, hidden_size=1024, mlp_size=2816, num_layers=24, num_heads=8, max_length=8192
)
MODELS = {
    "1.5B": llm.Architecture(
        vocab_size=151_936, hidden_size=1536, mlp_size=8960, num_heads=12, num_kv_heads=2, **_QWEN
    ),
    "7B": llm.Architecture(
        vocab_size=152_064,
        hidden_size=3584,
        mlp_size=18_944,
        num_heads=28,
        num_kv_heads=4,
        tie_embeddings=False,
        **_QWEN,
    ),
    "340M PGDN": _PAPERS.replace(mixer="pgdn", output_gate=False),
    "350M PKDA hybrid": _PAPERS.replace(mixer=("pkda", "pkda", "pkda", "attention")),
}


@dataclasses.dataclass(frozen=True)
class LanguageCase:
    """The accelerator's preset on replies of a length, with no other options than these."""

    algorithm: str
    model: str
    length: int
    options: dict = dataclasses.field(default_factory=dict)

    def build(self, folder, architecture=None):
        """The trainer and its task. The checkpoint has no weights."""
        model = str(without_weights(folder, architecture or MODELS[self.model]))
        if self.algorithm == "paper":
            (paper,) = reproduction.conditions("paper")
            return paper.algorithm.replace(model=model), envs.make(paper.task, **paper.task_options)
        trainer = preset(self.algorithm, "Countdown", hardware="accelerator", model=model).algorithm
        trainer = trainer.replace(**self.options)
        if self.algorithm in ("sft", "dpo"):
            return trainer, given_replies(self.length)
        return trainer.replace(max_new_tokens=self.length), envs.make("Countdown")


_ALL = {"lora_rank": None}
CASES = {
    "grpo-1.5B-all": LanguageCase("grpo", "1.5B", 4096, _ALL),
    "grpo-7B-lora": LanguageCase("grpo", "7B", 2048),
    "grpo-7B-all-8": LanguageCase("grpo", "7B", 2048, _ALL | {"mesh": (8, 1)}),
    "grpo-paper": LanguageCase("paper", "1.5B", 1024),
    "grpo-7B-all-4x2-kl": LanguageCase(
        "grpo", "7B", 4096, _ALL | {"mesh": (4, 2), "loss": llm.ClippedLoss(kl_weight=0.04)}
    ),
    "grpo-1.5B-float32": LanguageCase("grpo", "1.5B", 1024, {"dtype": "float32"}),
    "sft-7B-lora": LanguageCase("sft", "7B", 16_384),
    "dpo-1.5B-all": LanguageCase("dpo", "1.5B", 2048, _ALL | {"remat": False}),
    "grpo-340M-pgdn": LanguageCase("grpo", "340M PGDN", 2048, _ALL),
    "grpo-350M-hybrid": LanguageCase("grpo", "350M PKDA hybrid", 2048),
}


def without_weights(folder, architecture):
    """A checkpoint's folder with only its sizes and a small tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (CHECKPOINTS / "qwen2").glob("tokenizer*"):
        shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(hub_config.write_architecture(architecture)))
    return folder


def given_replies(length):
    """Each has so many tokens with its end, since that tokenizer never merges these."""
    replies = {"completion": "~", "chosen": "~", "rejected": "^"}
    replies = {name: x * (length - 1) for name, x in replies.items()}
    rows = [{"prompt": f"Write number {index}.", **replies} for index in range(10)]
    return llm.TextTask(rows[:8], rows[8:])


def plan_for_a_card(monkeypatch):
    """As the check does, without a compiler."""
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    monkeypatch.setattr(hardware, "device_memory", lambda: check.CARD_BYTES)


def planned(trainer, task):
    """What is stored of its plan. A job that does not fit is refused."""
    with mock.patch.object(sharding, "make_mesh"):  # Its devices are not here.
        trainer.check(task)
    context = trainer.context(task)
    plan = context.base.plan(context.dataset)
    return {
        "tokens": plan.tokens,
        "remat": plan.remat,
        "available": plan.available,
        "planned": dict(sorted(plan.phases.items())),
    }


def faults(result):
    """Why a job fails the check."""
    planned, compiled = result["planned"], result["compiled"]
    pairs = {name: (planned[name], compiled[name]) for name in planned}
    found = [
        f"For {name} the plan is {ours:,} bytes, and the compiler's figure {theirs:,}."
        for name, (ours, theirs) in pairs.items()
        if not theirs <= ours <= MOST_EXCESS * theirs
    ]
    return found + ["It does not fit."] * (max(compiled.values()) > result["available"])


HEADER = (
    "| Job | Method | Model | Trains | Reply | Cards | Tokens in a pass | `remat` "
    "| Compiler, GB | Plan, GB | Ratio |\n" + "| --- " * 11 + "|"
)


def row(name, result):
    case = CASES[name]
    compiled, plan = (max(result[x].values()) for x in ("compiled", "planned"))
    cells = [
        f"`{name}`",
        "GRPO" if case.algorithm == "paper" else case.algorithm.upper(),
        case.model,
        "adapters" if result["lora_rank"] else "all weights",
        f"{case.length:,}",
        " × ".join(map(str, case.options.get("mesh", (1,)))),
        f"{result['tokens']:,}",
        "yes" if result["remat"] else "no",
        *(f"{x / 1e9:.1f}" for x in (compiled, plan)),
        f"{plan / compiled:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def table(results):
    return "\n".join([HEADER, *(row(name, x) for name, x in results.items())])
