"""Tiny look-alikes of the models, data and code that the manual assumes a reader to have."""

import csv
import json
import shutil

import jax

from jaxrl import llm
from tests.helpers import ROOT

# A folder takes precedence over the hub's model of the same name.
MODELS = ("FOLDER_OR_NAME", "CAUSAL_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
_CHECKPOINT = ROOT / "tests/llm/checkpoints/llama"
_MAX_LENGTH = 2048

_ROWS = [
    {
        "prompt": f"Say {word}.",
        "answer": word,
        "completion": word,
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
    for name in MODELS:
        config = shutil.copytree(_CHECKPOINT, folder / name) / "config.json"
        longer = json.loads(config.read_text()) | {"max_position_embeddings": _MAX_LENGTH}
        config.write_text(json.dumps(longer))
    tokenizer = llm.load_tokenizer(_CHECKPOINT)
    sizes = llm.Architecture(
        vocab_size=272, hidden_size=16, mlp_size=16, num_layers=1, causal=False
    )
    model = jax.jit(llm.Decoder.create, static_argnums=1)(jax.random.key(0), sizes)
    llm.save_model(folder / "DIFFUSION_MODEL", model, tokenizer)

    for name, fields in _FIELDS.items():
        _write_table(folder / name, [{x: row[x] for x in fields.split()} for row in _ROWS])
    _write_table(folder / "questions.csv", _QUESTIONS)
    for name, source in _CODE.items():
        (folder / name).write_text(source, encoding="utf-8")


def _write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
