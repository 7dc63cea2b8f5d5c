"""Without running an example: all that the release's manual and today's show still exists."""

import re
from unittest import mock

import pytest

import jaxrl
from jaxrl.experiments import cli
from tests.helpers import ROOT
from tests.promises.manual import expected, manuals, names, pages, reader
from tests.promises.manual.manuals import EXAMPLES, PAGES


def test_every_name_and_option_in_the_prose_of_the_release_exists():
    assert len(manuals.RELEASE_NAMES) > 2000
    assert not (lost := names.missing(manuals.RELEASE_NAMES)), "\n".join(lost)


def test_every_name_in_todays_prose_exists():
    lost = []
    for path, page in manuals.TODAYS_PAGES.items():
        shown = set().union(*map(names.in_prose, pages.inline_code(page)))
        lost += [f"{path}: {name}" for name in names.missing(shown)]
    assert not lost, "\n".join(lost)


def test_every_example_compiles_and_its_names_keywords_and_flags_exist():
    lost = []
    for example, path in EXAMPLES.items():
        if example.language == "python":
            source = re.sub(r"(?m)^%.*", "", example.text)  # A notebook's magic.
            compile(source, path, "exec")
            shown = names.in_python(source)
        else:
            shown = names.in_shell(example.text)
        lost += [f"{path}: {name}" for name in names.missing(shown)]
    assert not lost, "\n".join(lost)


class _Accepted(Exception):
    pass


def test_every_training_command_is_accepted_up_to_its_training(folder, capsys):
    """So its algorithm, task and options exist, and its values suit them."""
    refused, seen = [], set()
    for path, page in PAGES.items():
        reader.save_files(page)
        shell = "\n".join(x.text for x in page if x.language == "bash" and x not in seen)
        seen.update(page)
        for words in (x for x in pages.jaxrl_commands(shell) if x[0] == "train"):
            given = {word.partition("=")[0] for word in words}
            if "--algo" not in given or "--sweep_file" in given:
                continue  # It reads what its page made earlier, and so is left to the slow tier.
            # No earlier command has run, and nothing could train in this workdir.
            line = [re.sub(r"^--model=runs/.*", "--model=CAUSAL_MODEL", word) for word in words]
            line = [*(x for x in line if x != "--distributed"), "--workdir=mine.py/run"]
            # Another library takes seconds to import, so its tasks are left to the slow tier.
            is_adapted = any(re.fullmatch(r"--env=\w+/[\w-]+", word) for word in words)
            last_call = (jaxrl.envs, "make") if is_adapted else (jaxrl, "train")
            try:
                with mock.patch.object(*last_call, side_effect=_Accepted):
                    cli.run(line)
            except _Accepted:
                continue
            refused.append(f"{path}: {' '.join(words)}\n{capsys.readouterr().err}")
    assert not refused, "\n".join(refused)


def test_every_example_is_run_or_is_listed_with_its_reason():
    assert [x.text for x in EXAMPLES if manuals.is_run(x) and not reader.is_known(x)] == []


def test_no_entry_is_stale():
    texts = [example.text for example in EXAMPLES]
    pieces = [*expected.SAVED_AS, *expected.BEFORE, *expected.AFTER]
    patterns = [*expected.NOT_RUN, *map(re.escape, pieces)]
    assert [x for x in patterns if not any(re.search(x, text) for text in texts)] == []


def test_a_deliberate_break_is_of_the_release_and_has_its_upgrade_step_in_the_changelog():
    release = pages.RELEASE.read_text("utf-8") + pages.RELEASE_NAMES.read_text("utf-8")
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [x for x in expected.BREAKS if x.old not in release or x.upgrade not in changelog] == []


@pytest.mark.parametrize(
    ("span", "lost"),
    [
        ("jaxrl.train(jaxrl.PPO(gamma=0.9), env, steps=, seeds=).plot()", []),
        ("jaxrl.risk.gone(1).more", ["jaxrl.risk: gone"]),
        ("llm.Sampling(gone=1)", ["jaxrl.llm.Sampling(): gone"]),
        ("result.curve(gone=1), result.runs", ["jaxrl.Result.curve(): gone"]),
        ("from jaxrl.kernels import gone", ["jaxrl.kernels: gone"]),
        ("from jaxrl import risk as r; r.cvar(gone=1)", ["jaxrl.risk.cvar(): gone"]),
        ("jaxrl eval runs/a --nodeterministic --gone=1", ["jaxrl eval --help: --gone"]),
        ("jaxrl reproduce gone", ["jaxrl list: gone"]),
    ],
)
def test_a_name_that_has_gone_is_found(span, lost):
    assert names.missing(names.in_prose(span)) == lost


def test_a_shared_example_runs_once_unless_a_new_one_follows_it():
    def page(*commands):
        return pages.examples("```bash\n{}\n```".format("\n".join(commands)))

    first, second, third = (f"jaxrl list {name}" for name in ("ppo", "sac", "td3"))
    manual = {
        "a.md": page(f"{first}  # a comment", "pip install .", second.replace(" ", " \\\n  ")),
        "release/a.md": page(first, second),
        "release/b.md": page(first, third, second),
    }
    found = {path: [x.text for x in page] for path, page in manuals.to_run(manual).items()}
    assert found == {"a.md": [first, second], "release/b.md": [first, third]}
