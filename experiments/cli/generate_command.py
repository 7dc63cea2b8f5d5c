"""`jaxrl generate`."""

import functools
from collections.abc import Sequence
from typing import Any

from absl import flags

from jaxrl import llm
from jaxrl.config import checked
from jaxrl.errors import ConfigError
from jaxrl.experiments.cli import compilation_cache
from jaxrl.llm.checkpoint import read_architecture
from jaxrl.llm.decoder import checked_precision
from jaxrl.llm.generation import encode_prompt
from jaxrl.llm.sampler import check_lengths
from jaxrl.llm.source import Source
from jaxrl.llm.tokenizer import read_tokenizer

USAGE = "--model=NAME_OR_FOLDER --prompt=TEXT [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    number = functools.partial(flags.DEFINE_float, flag_values=values)
    string("model", None, "A checkpoint's folder, or its name on the Hugging Face hub.")
    string("prompt", None, "The user's message, or with --nochat the text to continue.")
    string("system", None, "A system message. [the chat template's]")
    flags.DEFINE_bool("chat", None, "Use the chat template. [if there is one]", flag_values=values)
    integer("max_new_tokens", 256, "The most tokens in the reply.")
    number("temperature", 1.0, "Divides the logits; 0 always takes the likeliest token.")
    integer("top_k", None, "Draw from so many of the likeliest tokens.")
    number("top_p", 1.0, "Draw from the fewest tokens that have this probability.")
    integer("seed", 0, "Seeds the draws.")
    string("dtype", "float32", "The model's: float32 or bfloat16.")
    string("revision", None, "A branch, tag or commit on the hub. [main]")
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Prints the reply, and nothing else."""
    if arguments or not values.model or values.prompt is None:
        raise ConfigError(f"Give a model and one prompt, in quotes. Usage: jaxrl generate {USAGE}")
    sampling = llm.Sampling(temperature=values.temperature, top_k=values.top_k, top_p=values.top_p)
    limit = checked("max_new_tokens", values.max_new_tokens, int, minimum=1)
    seed, dtype = checked("seed", values.seed, int, minimum=0), checked_precision(values.dtype)
    prompt = _prompt(values)

    # The small files can refuse a command before the weights are fetched.
    source = Source(values.model, values.revision)
    architecture, tokenizer = read_architecture(source), read_tokenizer(source)
    check_lengths(architecture, [len(encode_prompt(tokenizer, prompt, values.chat))], limit)
    compilation_cache.enable(values.compilation_cache)
    model = llm.load_model(values.model, dtype=dtype, revision=values.revision)
    options = {"max_new_tokens": limit, "sampling": sampling, "seed": seed, "chat": values.chat}
    print(*llm.generate(model, tokenizer, [prompt], **options))


def _prompt(values: flags.FlagValues) -> Any:
    if values.system is None:
        return values.prompt
    if values.chat is False:
        raise ConfigError("--system is a part of a chat, so it cannot go with --nochat.")
    messages = {"system": values.system, "user": values.prompt}
    return [{"role": role, "content": content} for role, content in messages.items()]
