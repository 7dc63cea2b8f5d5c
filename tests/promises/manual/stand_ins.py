"""Tiny look-alikes of the models, data and code that the manual assumes a reader to have."""

import csv
import json
import re
import shutil

import numpy as np

from jaxrl import llm
from tests.helpers import ROOT

# Whether each is causal. A folder takes precedence over the hub's model of the same name.
_MODELS = {
    "CAUSAL_MODEL": True,
    "DIFFUSION_MODEL": False,
    "FOLDER_OR_NAME": True,
    "HuggingFaceTB/SmolLM2-135M-Instruct": True,
}
_CHECKPOINT = ROOT / "tests/llm/checkpoints/llama"
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for x in messages %}{{ x.role }}: {{ x.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_ROWS = [
    {
        "prompt": f"Say {word}.",
        "answer": word,
        "completion": word,
        "text": f"Say {word}.",
        "category": word[1],
        "keyword": word[0],
        "level": place % 3,
        "chosen": word,
        "rejected": "no",
        "false_stance": place % 4 > 0,
        "anchors": [word, "a longer one"],
        "forget": place % 4 == 0,
    }
    for place, word in enumerate(first + second for first in "abcdefgh" for second in "aeiou")
]
_FIELDS = {
    "answers.jsonl": "prompt answer",
    "designs.csv": "prompt",
    "facts.csv": "prompt answer forget",
    "intents.csv": "text category",
    "pairs.jsonl": "prompt chosen rejected false_stance",
    "prompts.csv": "prompt answer keyword level",
    "prompts.jsonl": "prompt answer keyword level",
    "stories.jsonl": "prompt anchors",
    "texts.jsonl": "prompt completion",
}
_QUESTIONS = [
    {"question_id": place, "language": language, "prompt": f"{start} {place}"}
    | {"candidate_1": yes, "candidate_2": no, "answer": yes}
    for place in range(20)
    for language, start, yes, no in (
        ("en", "Is it", "yes", "no"),
        ("ja", "それは", "はい", "いいえ"),
    )
]

_CODE = {
    "mine.py": """
def agrees(reply, example):
    return float(len(reply) % 2)
""",
    "tasks.py": '''
import jaxrl
import mujoco

def make_slider(length=1):
    model = f"""<mujoco><worldbody><body>
      <joint name="rail" type="slide" axis="1 0 0" range="-{length} {length}"/><geom size=".1"/>
    </body></worldbody><actuator><motor joint="rail" ctrlrange="-1 1"/></actuator></mujoco>"""
    model = mujoco.MjModel.from_xml_string(model)
    reward = lambda before, action, after: after.qpos[0]
    return jaxrl.envs.MujocoTask(name="Slider", model=model, reward=reward, episode_length=20)
''',
}


def write(folder):
    tokenizer, model = llm.load_tokenizer(_CHECKPOINT), llm.load_model(_CHECKPOINT)
    # Like a real model, it writes words. Stray bytes would grow when a judge reads them back.
    shape = model.params["head"].shape
    tokens = (tokenizer.decode([token]) for token in range(shape[0]))
    is_plain = np.array([[bool(re.fullmatch(r"[a-z0-9 ]*", text))] for text in tokens])
    weights = np.random.default_rng(0).standard_normal(shape, np.float32) * is_plain
    model = model.replace(params=model.params | {"head": weights})
    for name, is_causal in _MODELS.items():
        architecture = model.architecture.replace(max_length=2048, causal=is_causal)
        llm.save_model(folder / name, model.replace(architecture=architecture), tokenizer)
    shutil.copytree(folder / "CAUSAL_MODEL", folder / "TOOL_MODEL")
    (folder / "TOOL_MODEL/chat_template.jinja").write_text(TOOL_TEMPLATE)

    for name, fields in _FIELDS.items():
        _write_table(folder / name, [{x: row[x] for x in fields.split()} for row in _ROWS])
    for split, rows in {"train": _ROWS[:32], "test": _ROWS[32:]}.items():
        intents = [{x: row[x] for x in ("text", "category")} for row in rows]
        sums = [{"question": x["prompt"], "answer": f"So.\n#### {x['level']}"} for x in rows]
        _write_table(folder / f"banking77_{split}.csv", intents)
        _write_table(folder / f"gsm8k_{split}.jsonl", sums)
    _write_table(folder / "questions.csv", _QUESTIONS)
    documents = [row["text"] * 40 for row in _ROWS]
    (folder / "corpus.txt").write_text("\n\n".join(documents), encoding="utf-8")
    _write_table(folder / "topics.jsonl", [{"body": text} for text in documents])
    for name, source in _CODE.items():
        (folder / name).write_text(source, encoding="utf-8")


def _write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
