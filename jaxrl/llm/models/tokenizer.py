"""Text to tokens and back."""

import functools
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core import ConfigError, StorageError, checked, files
from jaxrl.llm.models import chat_template
from jaxrl.llm.models.chat_template import Conversation
from jaxrl.llm.models.source import Source, extra, parse_object

BYTE_VOCABULARY = 257
"""A token for each byte, and the end token."""

DEFAULT_GAP = 64
"""The length of a diffusion model's completions, if nothing else sets it."""

_END, _GAP_LENGTH = "<|end|>", "gap_length"
_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    """A checkpoint's tokenizer, chat template and end tokens. `load_tokenizer` makes one."""

    def __init__(self, origin: str, texts: Mapping[str, str]) -> None:
        def read(name: str) -> dict[str, Any]:
            return parse_object(texts.get(name, "{}"), f"{name} of {origin}")

        self.files = {name: text for name, text in texts.items() if name != "config.json"}
        self._backend = _read_backend(origin, texts["tokenizer.json"])
        config = read("tokenizer_config.json")
        named = read("special_tokens_map.json") | config
        self._special = {x: _token_text(named[x]) for x in _SPECIAL_TOKENS if named.get(x)}
        self._template = texts.get("chat_template.jinja") or _default_template(config)

        generation = read("generation_config.json")
        ends = generation.get("eos_token_id", read("config.json").get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._id("eos_token")]
        self.end_tokens = tuple(dict.fromkeys(x for x in ends if isinstance(x, int)))
        self.gap_length: int | None = checked(
            _GAP_LENGTH, generation.get(_GAP_LENGTH), int | None, minimum=1
        )
        """That of the completions that a diffusion model was trained on."""
        generation["eos_token_id"] = list(self.end_tokens) or None
        self.files["generation_config.json"] = json.dumps(generation, indent=2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.files == other.files

    def __hash__(self) -> int:
        return hash(self.files["tokenizer.json"])

    def with_template_kwargs(
        self, kwargs: Mapping[str, Any] | str | None, *, legacy: bool | None = None
    ) -> "Tokenizer":
        """One whose chat template always gets these options. Its files keep them."""
        if kwargs:
            raise ConfigError("The chat template takes no options.")
        return self

    @property
    def end_token(self) -> int:
        """The one of `end_tokens` that closes a completion in training."""
        if not self.end_tokens:
            raise ConfigError(
                "This checkpoint names no end token, so a completion could not finish."
            )
        named = self._id("eos_token")
        return self.end_tokens[0] if named is None else int(named)

    @functools.cached_property
    def reads_bytes(self) -> bool:
        """Whether it is that of a model that jaxrl built from scratch."""
        is_small = self._backend.get_vocab_size() == BYTE_VOCABULARY
        return bool(is_small and self._special.get("eos_token") == _END)

    @property
    def checksum(self) -> str:
        """Of what decides a prompt's tokens besides `tokenizer.json`."""
        return f"{zlib.crc32(json.dumps([self._template, self._special]).encode()):08x}"

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` works."""
        return self._template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """All the tokens of a text, after the start token if the tokenizer adds one."""
        if not isinstance(text, str):
            raise ConfigError(f"{text!r:.100} is not text.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"Character {error.start} of the text is not Unicode.") from error
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(
        self, messages: Conversation, *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of messages with a `role` and a `content`. `variables` go to the template."""
        if self._template is None:
            raise ConfigError("This checkpoint has no chat template. Give it plain text.")
        variables = self._special | {"add_generation_prompt": add_generation_prompt} | variables
        text = chat_template.render(self._template, messages, variables)
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Iterable[Any], *, skip_special_tokens: bool = True) -> str:
        """The text of some tokens."""
        ids = [int(token) for token in tokens]
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_ids(self) -> dict[str, Any]:
        """Its entries in a model's `config.json`."""
        ids = {f"{name}_id": self._id(name) for name in ("bos_token", "pad_token")}
        return ids | {"eos_token_id": list(self.end_tokens) or None}

    def _id(self, name: str) -> Any:
        return self._backend.token_to_id(self._special[name]) if name in self._special else None


def load_tokenizer(name: files.PathLike, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer in a folder, or of this name on the hub."""
    return read_tokenizer(Source(name, revision))


def read_tokenizer(source: Source) -> Tokenizer:
    """That of a checkpoint."""
    texts = {name: files.read_text(source.require(name)) for name in tokenizer_files(source)}
    return Tokenizer(source.name, texts)


def tokenizer_files(source: Source) -> list[str]:
    """Those that it has. One that may only be missing from the cache is refused, if it matters."""
    source.require("tokenizer.json")
    for name in ("tokenizer_config.json", "generation_config.json"):
        source.find(name, surely=True)
    config = source.read_json("tokenizer_config.json")
    source.find("chat_template.jinja", surely=not _default_template(config))
    source.find("special_tokens_map.json", surely=not config.get("eos_token"))
    return [name for name in _FILES if source.find(name)]


def with_gap_length(texts: Mapping[str, str], length: int) -> dict[str, str]:
    """A tokenizer's files, with a `gap_length`."""
    generation = json.loads(texts["generation_config.json"]) | {_GAP_LENGTH: length}
    return {**texts, "generation_config.json": json.dumps(generation, indent=2)}


@functools.cache
def byte_tokenizer() -> Tokenizer:
    """Reads any script without having seen any text."""
    tokenizers = extra("tokenizers")
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(splitter.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_END])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "pad_token": _END}
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return Tokenizer("the byte tokenizer", texts)


def _read_backend(origin: str, text: str) -> Any:
    tokenizers = extra("tokenizers")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # It raises nothing narrower.
        raise StorageError(f"tokenizer.json of {origin} is damaged: {error}.") from error
    # A file can ask for either, and would then cut long prompts without a word.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _token_text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _default_template(config: dict[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None
