"""Text to tokens and back."""

import functools
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core import ConfigError, StorageError, checked, files
from jaxrl.llm.cache import derived
from jaxrl.llm.models.chat_template import MARK, ChatTemplate
from jaxrl.llm.models.messages import Conversation, read_messages, read_template_kwargs
from jaxrl.llm.models.source import Source, extra, parse_object
from jaxrl.llm.models.turns import closing_token

BYTE_VOCABULARY = 257
"""A token for each byte, and the end token."""

DEFAULT_GAP = 64
"""The length of a diffusion model's completions, if nothing else sets it."""

_END, _GAP_LENGTH, _KWARGS = "<|end|>", "gap_length", "chat_template_kwargs"
_FAST, _FOR_DOCUMENTS = "PreTrainedTokenizerFast", "jaxrl_documents"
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

    def __init__(self, origin: str, texts: Mapping[str, str], *, legacy: bool = False) -> None:
        def read(name: str) -> dict[str, Any]:
            return parse_object(texts.get(name, "{}"), f"{name} of {origin}")

        self._origin, self._texts, self.is_legacy = origin, dict(texts), legacy
        self.files = {name: text for name, text in texts.items() if name != "config.json"}
        self._backend = _read_backend(origin, texts["tokenizer.json"])
        config = self._config = read("tokenizer_config.json")
        named = read("special_tokens_map.json") | config
        self._special = {x: _token_text(named[x]) for x in _SPECIAL_TOKENS if named.get(x)}
        self._template = texts.get("chat_template.jinja") or _named_template(config)
        self.template_kwargs = read_template_kwargs(config.get(_KWARGS))
        """The options that its chat template always gets."""

        generation = read("generation_config.json")
        ends = generation.get("eos_token_id", read("config.json").get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._id("eos_token")]
        self.turn_end = None if legacy else self._find_turn_end(ends)
        """The token with which the chat template ends the assistant's turn, if it has one."""
        ends.append(self.turn_end)
        self.end_tokens = tuple(dict.fromkeys(x for x in ends if isinstance(x, int)))
        self.gap_length: int | None = checked(
            _GAP_LENGTH, generation.get(_GAP_LENGTH), int | None, minimum=1
        )
        """That of the completions that a diffusion model was trained on."""
        generation["eos_token_id"] = list(self.end_tokens) or None
        self.files["generation_config.json"] = json.dumps(generation, indent=2)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tokenizer):
            return False
        return self.files == other.files and self.is_legacy == other.is_legacy

    def __hash__(self) -> int:
        return hash(self.files["tokenizer.json"])

    def with_template_kwargs(
        self, kwargs: Mapping[str, Any] | str | None, *, legacy: bool | None = None
    ) -> "Tokenizer":
        """One whose chat template always gets these options. Its files keep them.

        A `legacy` one gives the tokens of version 0.1.0, so that a run of that version continues.
        """
        given = read_template_kwargs(kwargs)
        if not (given or legacy):
            return self
        return self._variant(json.dumps(given), bool(legacy))

    @property
    def end_token(self) -> int:
        """The one of `end_tokens` that closes a completion in training."""
        if not self.end_tokens:
            raise ConfigError(
                "This checkpoint names no end token, so a completion could not finish."
            )
        named = self._id("eos_token")
        return self.end_tokens[0] if named is None else int(named)

    @property
    def start_token(self) -> int:
        """What a document's first token is predicted from: its own, or else the end token."""
        own = [*self._start_tokens, self._id("bos_token")][0]
        return self.end_token if own is None else int(own)

    @functools.cached_property
    def vocab_size(self) -> int:
        """The rows that a model's embedding needs."""
        return int(max(self._backend.get_vocab().values())) + 1

    def for_documents(self) -> "Tokenizer":
        """That of a model which is pretrained with it, so that prompts begin as documents did.

        It puts `start_token` before every text, in transformers too. It has one end token, and no
        chat template.
        """
        return self if self._config.get(_FOR_DOCUMENTS) else self._for_documents

    @functools.cached_property
    def reads_bytes(self) -> bool:
        """Whether it is that of a model that jaxrl built from scratch."""
        is_small = self._backend.get_vocab_size() == BYTE_VOCABULARY
        return bool(is_small and self._special.get("eos_token") == _END)

    @property
    def checksum(self) -> str:
        """Of what decides a prompt's tokens besides `tokenizer.json`."""
        parts = [self._template, self._special, *self.template_kwargs.items()]
        return f"{zlib.crc32(json.dumps(parts).encode()):08x}"

    @property
    def has_chat_template(self) -> bool:
        """Whether `encode_chat` works."""
        return self._template is not None

    @functools.cached_property
    def end_pattern(self) -> re.Pattern[str]:
        """Finds the end tokens in a text."""
        texts = self._added_texts(self.end_tokens)
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    def template(self, kwargs: Mapping[str, Any] | None = None) -> ChatTemplate:
        """The chat template, with its own options and these."""
        if self._template is None:
            raise ConfigError("This checkpoint has no chat template. Give it plain text.")
        kwargs = self.template_kwargs | (read_template_kwargs(kwargs) if kwargs else {})
        source = "tools" in kwargs and _named_template(self._config, "tool_use")
        return ChatTemplate(source=source or self._template, variables=self._special).given(kwargs)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """All the tokens of a text, after the start token if the tokenizer adds one."""
        if not isinstance(text, str):
            raise ConfigError(f"{text!r:.100} is not text.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"Character {error.start} of the text is not Unicode.") from error
        own = add_special_tokens and self.is_legacy
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=own)[0].ids
        start = self._start_tokens if add_special_tokens and not own else []
        return tokens if tokens[: len(start)] == start else start + tokens

    def encode_plain(self, texts: list[str], *, offsets: bool = False) -> list[Any]:
        """The library's `Encoding` of each. No special token is added, or read from its name."""
        backend = self._plain_backend
        encode = backend.encode_batch if offsets else backend.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))

    def encode_after(self, before: str, text: str) -> list[int]:
        """The tokens of a text that continues another, whose own tokens stay as they are."""
        # No token spans an end token, so what precedes the last one cannot matter.
        before = before[max((x.start() for x in self.end_pattern.finditer(before)), default=0) :]
        head = self._recent_tokens(before)
        tokens = self.encode(before + text, add_special_tokens=False)
        if tokens[: len(head)] == head:
            return tokens[len(head) :]
        return self.encode(text, add_special_tokens=False)

    def encode_chat(
        self, messages: Conversation, *, add_generation_prompt: bool | None = None, **variables: Any
    ) -> list[int]:
        """The tokens of messages. `variables`, such as `tools`, go to the template.

        By default they are a prompt: a last message of the assistant's is left open, and any other
        is followed by the generation prompt. `add_generation_prompt` closes every message.
        """
        template = self.template(variables)
        if self.is_legacy:
            text = template.render(messages, add_generation_prompt is not False)
        elif add_generation_prompt is None:
            text = template.prompt(self.bare_messages(messages))
        else:
            text = template.whole(self.bare_messages(messages), add_generation_prompt)
        return self.encode(text, add_special_tokens=False)

    def is_rendered(self, text: str) -> bool:
        """Whether a text ends as the chat template ends a prompt."""
        has_turns = self.turn_end is not None and self.end_pattern.search(text)
        return bool(has_turns and self._cue and text.rstrip().endswith(self._cue))

    def bare(self, text: str) -> str:
        """Without a start token at its start and end tokens at its end, which are added anyway."""
        if start := self._special.get("bos_token"):
            text = text.removeprefix(start)
        for found in reversed([*self.end_pattern.finditer(text)]):
            if not text[found.end() :].strip():
                text = text[: found.start()]
        return text

    def bare_messages(self, messages: Conversation) -> list[dict[str, Any]]:
        """As a template takes them, each with its `bare` content."""
        return [x | {"content": self.bare(x["content"])} for x in read_messages(messages)]

    def decode(self, tokens: Iterable[Any], *, skip_special_tokens: bool | None = None) -> str:
        """The text of some tokens.

        By default it leaves out the start, end and padding tokens, and keeps tags such as
        `<think>`. `skip_special_tokens` leaves out all that the tokenizer calls special, or none.
        """
        ids, skips = [int(token) for token in tokens], skip_special_tokens
        if skips is None and not self.is_legacy:
            ids, skips = [token for token in ids if token not in self._silent_tokens], False
        return str(self._backend.decode(ids, skip_special_tokens=skips is not False))

    def token_ids(self) -> dict[str, Any]:
        """Its entries in a model's `config.json`."""
        ids = {f"{name}_id": self._id(name) for name in ("bos_token", "pad_token")}
        return ids | {"eos_token_id": list(self.end_tokens) or None}

    def _id(self, name: str) -> Any:
        return self._backend.token_to_id(self._special[name]) if name in self._special else None

    def _added_texts(self, tokens: Iterable[Any]) -> list[str]:
        """Of those that are no ordinary piece of a word."""
        added = self._backend.get_added_tokens_decoder()
        return [added[token].content for token in tokens if token in added]

    def _find_turn_end(self, ends: list[Any]) -> int | None:
        """A base model's files often name only the end of a document."""
        if self._template is None:
            return None
        added = self._backend.get_added_tokens_decoder().items()
        texts = {x.content: token for token, x in added if x.special or token in ends}
        template = ChatTemplate(source=self._template, variables=self._special)
        return texts.get(closing_token(template, list(texts)))

    @functools.cached_property
    def _plain_backend(self) -> Any:
        backend = _read_backend(self._origin, self.files["tokenizer.json"])
        backend.encode_special_tokens = True
        backend.post_processor = None  # Some trim the offsets.
        return backend

    @functools.cached_property
    def _for_documents(self) -> "Tokenizer":
        backend = _read_backend(self._origin, self.files["tokenizer.json"])
        start, end = map(backend.id_to_token, (self.start_token, self.end_token))
        backend.add_special_tokens([start, end])
        # A template cannot spell every token, so it calls this one by another name.
        backend.post_processor = extra("tokenizers").processors.TemplateProcessing(
            single="start $A",
            pair="start $A start $B",
            special_tokens=[{"id": "start", "ids": [self.start_token], "tokens": [start]}],
        )
        config = {"tokenizer_class": _FAST, "pad_token": end, **self._special, _FOR_DOCUMENTS: True}
        config |= {"bos_token": start, "eos_token": end, "clean_up_tokenization_spaces": False}
        texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
        return Tokenizer(self._origin, texts)

    @functools.cached_property
    def _cue(self) -> str:
        text = self.template().render([{"role": "user", "content": MARK}], True)
        return text.rpartition(MARK)[2].strip()

    @functools.cached_property
    def _start_tokens(self) -> list[int]:
        """What precedes a plain text. Nothing follows one, since a completion must."""
        start, is_wanted = self._id("bos_token"), self._config.get("add_bos_token")
        if start is not None and isinstance(is_wanted, bool):
            return [start] * is_wanted
        probe = self._backend.encode("a")
        return list(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    @functools.cached_property
    def _silent_tokens(self) -> frozenset[int]:
        named = {*map(self._id, _SPECIAL_TOKENS), *self.end_tokens}
        added = self._backend.get_added_tokens_decoder()
        return frozenset(token for token, x in added.items() if x.special and token in named)

    @derived
    def _recent_tokens(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    @derived
    def _variant(self, kwargs: str, legacy: bool) -> "Tokenizer":
        texts, given = self._texts, json.loads(kwargs)
        if given:
            self.template(given)
            config = self._config | {_KWARGS: self.template_kwargs | given}
            texts = texts | {"tokenizer_config.json": json.dumps(config, indent=2)}
        return Tokenizer(self._origin, texts, legacy=legacy)


def load_tokenizer(
    name: files.PathLike, *, revision: str | None = None, base: files.PathLike | None = None
) -> Tokenizer:
    """The tokenizer in a folder, or of this name on the hub. `base` is as in `load_model`."""
    return read_tokenizer(Source(name, revision, base=base))


def corpus_tokenizer(name: files.PathLike | None, revision: str | None = None) -> Tokenizer:
    """`for_documents` of the tokenizer in a folder or on the hub, or of bytes if there is none."""
    tokenizer = byte_tokenizer() if name is None else load_tokenizer(name, revision=revision)
    if not tokenizer.end_tokens:
        raise ConfigError(
            f"The tokenizer {name} names no end token to close a document with. Give one of its "
            'tokens in its tokenizer_config.json, as in {"eos_token": "<|endoftext|>"}.'
        )
    return tokenizer.for_documents()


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
    source.find("chat_template.jinja", surely=not _named_template(config))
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
    config = {"tokenizer_class": _FAST, "eos_token": _END, "pad_token": _END}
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


def _named_template(config: dict[str, Any], name: str = "default") -> str | None:
    given = config.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = (x for x in listed if isinstance(x, dict) and x.get("name") == name)
    template = next(named, {}).get("template")
    return template if isinstance(template, str) else None
