"""The manual leaves out no task and no option."""

from jaxrl import envs
from jaxrl.control import PixelSAC, RecurrentPPO
from jaxrl.control.actor_critic.off_policy import OffPolicy
from jaxrl.core.config import list_options
from jaxrl.envs.registry import default_options
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from tests.docs.pages import page
from tests.helpers import ROOT

TEXT_PAGES = {
    **dict.fromkeys(("sft", "dpo", "denoising"), "post_training"),
    **dict.fromkeys(("gradient_ascent", "leak_attack"), "unlearning"),
    "diffu_grpo": "agrpo",
    "multi_turn": "sampo",
    "pmd_part": "pmd_mean",
    "reward_model": "agreement_penalty",
    "self_rewarding": "temporal_sr",
}


def test_every_task_and_option_is_documented():
    assert all(f"`{name}`" in page("docs/guides/environments.md") for name in envs.names())
    assert all(
        f"`{name}`" in page("docs/guides/mean_field.md") for name in envs.names("mean_field")
    )
    assert all(f"`{name}`" in page("docs/methods/cvar.md") for name in envs.names("tabular"))
    for task in envs.names("text"):
        names = [task, *(one.name for one in list_options(default_options(task)))]
        assert all(f"`{name}`" in page("docs/guides/text_tasks.md") for name in names)
    for name, entry in ALGORITHMS.items():
        algorithm = default_algorithm(name)
        pages = [{"caps": "pave", "shac": "rfo"}.get(part, part) for part in name.split("_")]
        if name.startswith("cvar"):
            pages = ["cvar"]
        if isinstance(algorithm, PixelSAC):
            pages = ["pamd", "sac"]
        if isinstance(algorithm, RecurrentPPO):
            pages = ["recurrent_ppo", "ppo"]
        if entry.family == "text":
            pages = ["llm", "post_training", "grpo", "diffusion", TEXT_PAGES.get(name, name)]
        if entry.family == "mean_field":
            pages = ["mean_field", "rspg"]
        pages += ["off_policy"] * isinstance(algorithm, OffPolicy)
        text = "".join(page(path) for one in pages for path in ROOT.glob(f"docs/*/{one}.md"))
        for option in list_options(algorithm):
            # A wrapped learner is registered too, and has its own page.
            name = option.name.removeprefix("representation.").removeprefix("architecture.")
            assert f"`{name}`" in text or name.startswith("learner.")
    assert all(
        f"`{one.name}`" in page("docs/guides/pixels.md") for one in list_options(envs.Pixels())
    )
