"""`jaxrl generate`."""

import functools
from collections.abc import Sequence
from typing import Any

from absl import flags

from jaxrl import llm
from jaxrl.core import ConfigError, checked
from jaxrl.experiments.cli import compilation_cache
from jaxrl.llm.generation.text import read_request, reply_limit
from jaxrl.llm.models.checkpoint import read_architecture, read_model
from jaxrl.llm.models.decoder import checked_precision
from jaxrl.llm.models.source import Source
from jaxrl.llm.models.tokenizer import read_tokenizer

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
    integer("max_new_tokens", None, "The most tokens in the reply. [256, or a diffusion model's]")
    string("suffix", None, "For a diffusion model: the text that follows the reply.")
    integer("steps", None, "Its passes. [one for each token]")
    integer("block_length", None, "It fills blocks of so many tokens left to right. [one block]")
    string("order", None, "What it reveals first: confidence, entropy or random. [confidence]")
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
    checked("max_new_tokens", values.max_new_tokens, int | None, minimum=1)
    given: Any = {x: values[x].value for x in vars(llm.Unmasking()) if values[x].value is not None}
    seed, dtype = checked("seed", values.seed, int, minimum=0), checked_precision(values.dtype)
    prompts, options = [_prompt(values)], dict[str, Any](chat=values.chat)
    options["unmasking"] = llm.Unmasking(**given) if given else None
    options["suffixes"] = None if values.suffix is None else [values.suffix]

    # The small files can refuse a command before the weights are fetched.
    source = Source(values.model, values.revision)
    architecture, tokenizer = read_architecture(source), read_tokenizer(source)
    limit = reply_limit(architecture, tokenizer, values.max_new_tokens)
    read_request(architecture, tokenizer, prompts, limit, **options)
    model = read_model(source, dtype, None)
    options |= {"max_new_tokens": limit, "sampling": sampling, "seed": seed}
    print(*llm.generate(model, tokenizer, prompts, **options))


def _prompt(values: flags.FlagValues) -> Any:
    if values.system is None:
        return values.prompt
    if values.chat is False:
        raise ConfigError("--system is a part of a chat, so it cannot go with --nochat.")
    messages = {"system": values.system, "user": values.prompt}
    return [{"role": role, "content": content} for role, content in messages.items()]
