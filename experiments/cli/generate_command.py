"""`jaxrl generate`."""

import functools
from collections.abc import Sequence
from typing import Any

from absl import flags
from jax.sharding import Mesh

from jaxrl import llm
from jaxrl.core import ConfigError, activity, checked, lockstep
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.experiments.cli import cluster, compilation_cache, parsing
from jaxrl.llm.generation.job import Job, JobOptions
from jaxrl.llm.generation.reply_file import Lines, checked_path, write_replies
from jaxrl.llm.models import sharding
from jaxrl.llm.tasks.columns import Columns
from jaxrl.llm.tasks.examples import Example

USAGE = "--model=NAME_OR_FOLDER (--prompt=TEXT | --data=FILE) [--out=FILE.jsonl] [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    number = functools.partial(flags.DEFINE_float, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    string("model", None, "A checkpoint's folder, or its name on the Hugging Face hub.")
    string("prompt", None, "The user's message, or with --nochat the text to continue.")
    string("data", None, "A file of prompts instead, as jaxrl train takes it.")
    reading = "How to read that file, as in training: prompt_column=question, or quotes=false."
    flags.DEFINE_multi_string("set", None, reading, flag_values=values)
    integer("num_samples", 1, "Replies to each prompt.")
    string("out", None, "A .jsonl file with a line for each reply. The same command continues it.")
    string("system", None, "A system message, for prompts that have none. [the chat template's]")
    boolean("chat", None, "Use the chat template. [if there is one]")
    string("chat_template_kwargs", None, 'Its options as JSON, such as {"enable_thinking": false}.')
    integer("max_new_tokens", None, "The most tokens in the reply. [256, or a diffusion model's]")
    string("suffix", None, "For a diffusion model: the text that follows the reply.")
    integer("steps", None, "Its passes. [one for each token]")
    integer("block_length", None, "It fills blocks of so many tokens left to right. [one block]")
    string("order", None, "What it reveals first: confidence, entropy or random. [confidence]")
    number("temperature", 1.0, "Divides the logits; 0 always takes the likeliest token.")
    integer("top_k", None, "Draw from so many of the likeliest tokens.")
    number("top_p", 1.0, "Draw from the fewest tokens that have this probability.")
    integer("seed", 0, "Seeds the draws.")
    integer("batch_size", None, "The most replies that are written at once. [by memory]")
    string("dtype", "float32", "The model's: float32 or bfloat16.")
    string("revision", None, "A branch, tag or commit on the hub. [main]")
    string("mesh", None, "Devices along `data` and `model`, such as 2,4. [one device]")
    boolean("progress", True, "With --data or --out, show progress on standard error.")
    cluster.define_flags(values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Prints one reply alone, and several as JSON Lines, unless they go to a file."""
    if arguments or not values.model or (values.prompt is None) == (values.data is None):
        raise ConfigError(
            f"Give a model, and one prompt in quotes or a file. Usage: jaxrl generate {USAGE}"
        )
    shape = _mesh_shape(values)
    with cluster.sharing_a_model(values) as is_shared:
        if is_shared and not sharding.spans_processes(shape):
            raise ConfigError("Several processes need a --mesh of all their devices.")
        _generate(values, sharding.make_mesh(shape))


def _generate(values: flags.FlagValues, mesh: Mesh | None) -> None:
    options, columns, is_leader = _options(values), _columns(values), lockstep.is_leader()
    path = None if values.out is None else checked_path(values.out, values.data)
    examples: Any
    if values.data is None:
        rows = {"--prompt": {"prompt": values.prompt}}
        examples = {x: Example(prompt=values.prompt, origin=x, fields={}) for x in rows}
    else:
        rows = columns.rows(values.data)
        examples = columns.by_role(rows)
    loading = {x: values[x].value for x in ("chat_template_kwargs", "dtype", "revision")}
    is_long = values.data is not None or path is not None
    with activity.shown(values.progress and is_long and is_leader):
        job = Job(values.model, examples, options, mesh=mesh, **loading)
        if lockstep.is_on() and not _is_same_in_all(job.describe() | {"out": bool(path)}):
            raise ConfigError("The processes have different prompts or settings.")
        if path is not None:
            write_replies(job, list(rows.values()), path, values.progress)
        elif not is_leader:
            list(job.replies())
        elif job.size == 1 and not is_long:
            print(*(reply.text for replies in job.replies() for reply in replies))
        else:
            lines, done = Lines(list(rows.values()), options.num_samples), 0
            for replies in job.replies():
                print(lines.text(done, replies), end="", flush=True)
                done += len(replies)


def _is_same_in_all(settings: dict[str, Any]) -> bool:
    first, *others = lockstep.gather(settings)
    return all(x == first for x in others)


def _mesh_shape(values: flags.FlagValues) -> tuple[int, ...] | None:
    if values.mesh is None:
        return None
    sizes = parsing.parse_value("mesh", values.mesh, tuple[int, ...])
    if len(sizes) != 2:
        raise ConfigError(f"--mesh={values.mesh} must have two sizes, for data and for model.")
    return tuple(checked("mesh", sizes, tuple[int, ...], minimum=1))


def _options(values: flags.FlagValues) -> JobOptions:
    def given(names: Any) -> dict[str, Any]:
        return {x: values[x].value for x in names if x in values and values[x].value is not None}

    unmasking = given(vars(llm.Unmasking()))
    return JobOptions(
        sampling=llm.Sampling(**given(vars(llm.Sampling()))),
        unmasking=llm.Unmasking(**unmasking) if unmasking else None,
        **given(vars(JobOptions())),
    )


def _columns(values: flags.FlagValues) -> Columns:
    assignments = [x.strip().removeprefix(TASK_PREFIX) for x in values.set or []]
    for name in parsing.split("set", assignments):
        if name in values:
            raise ConfigError(f"In jaxrl generate, {name} is a flag of its own: --{name}=VALUE.")
    if assignments and values.data is None:
        raise ConfigError("--set says how to read a file, so it needs --data.")
    return Columns(**parsing.parse_settings(Columns(), assignments))
