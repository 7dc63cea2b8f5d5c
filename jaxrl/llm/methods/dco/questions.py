"""Questions that have a form in each of several languages, with aligned candidate answers."""

import logging
import unicodedata
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.llm.cache import derived
from jaxrl.llm.models.chat_template import is_begun
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.training.dataset import MAX_TOKENS, TokenizedDataset, look_up, pad_right
from jaxrl.llm.training.rows import Rows

MAX_CANDIDATES, MAX_LANGUAGES = 64, 256

_SCRIPTS_WITHOUT_SPACES = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
_logger = logging.getLogger("jaxrl")


class Questions:
    """Tables over a dataset, each of whose examples is one form of a question.

    The questions below `train_size` are for training, and the others held out.
    """

    def __init__(
        self, dataset: TokenizedDataset, languages: tuple[str, ...], separator: str | None
    ) -> None:
        self.dataset, examples = dataset, dataset.examples
        found = sorted({_language(example) for example in examples})
        self.languages = [*map(_language_name, languages)] or found
        for name in set(self.languages) - set(found):
            raise ConfigError(
                f"No example is in the language {name!r}. There are {', '.join(found):.200}."
            )
        if not 2 <= len(set(self.languages)) == len(self.languages) <= MAX_LANGUAGES:
            raise ConfigError(
                f"There must be 2 to {MAX_LANGUAGES} distinct languages: {self.languages!s:.200}."
            )

        candidates = [_candidates(example) for example in examples]
        self.answers = np.array([*map(_right_one, examples, candidates)], np.int32)
        """For each example, the index of its right candidate, or -1."""
        sides = self._aligned(candidates)
        self.train_size, self.held_out_size = map(len, sides)
        self.forms = np.array([*sides[0], *sides[1]], np.int32)
        """[questions, languages]: ids in the dataset, and -1 where a form is missing."""
        self.counts = np.array([*map(len, candidates)], np.int32)[self.forms.max(1)]
        """Of each question's candidates."""
        self._tokens = self._encode(candidates, separator)
        self.length = self._tokens.shape[2]
        for name, forms in zip(self.languages, self.forms.T, strict=True):
            if (forms >= 0).sum() == 1:
                origin = examples[forms.max()].origin
                _logger.warning("Only %s is in the language %r. Is that misspelt?", origin, name)

    def rows(self, forms: Any, candidates: Any) -> Rows:
        """Some candidates, [forms, any number], of each form. A missing one is masked."""
        ids = jnp.maximum(forms, 0)
        tokens = jnp.take_along_axis(look_up(self._tokens, ids), candidates[..., None], axis=1)
        tokens = jnp.where(forms[:, None, None] >= 0, tokens, -1).reshape(-1, self.length)
        return Rows.given(self.dataset.prompts(ids), tokens)

    def _aligned(self, candidates: list[list[str]]) -> tuple[list[Any], list[Any]]:
        """The forms of the training questions, and of the held-out ones."""
        examples, forms = self.dataset.examples, dict[str, list[int]]()
        for index, example in enumerate(examples):
            if (language := _language(example)) not in self.languages:
                continue
            row = forms.setdefault(example.question, [-1] * len(self.languages))
            column = self.languages.index(language)
            if row[column] >= 0:
                raise ConfigError(
                    f"In {example.origin}: {examples[row[column]].origin} has the same "
                    "question_id and language."
                )
            if (other := max(row)) >= 0 and len(candidates[other]) != len(candidates[index]):
                raise ConfigError(
                    f"In {example.origin}: there are {len(candidates[index])} candidates, and "
                    f"{len(candidates[other])} in {examples[other].origin}, its other form."
                )
            for other in (x for x in row if x >= 0 and min(self.answers[[x, index]]) >= 0):
                if self.answers[other] != self.answers[index]:
                    raise ConfigError(
                        f"In {example.origin}: the answer is another candidate than in "
                        f"{examples[other].origin}. Their order must be the same in every language."
                    )
            row[column] = index
        if alone := [row for row in forms.values() if sum(x >= 0 for x in row) < 2]:
            _logger.warning(
                "%d questions have one language and are left out, such as %s.",
                len(alone),
                examples[max(alone[0])].origin,
            )
        self.unpaired = sum(max(row) >= self.dataset.train_size for row in alone)
        """The held-out questions that have one form, and so no consistency."""
        whole = [row for _, row in sorted(forms.items()) if sum(x >= 0 for x in row) > 1]
        train = [row for row in whole if max(row) < self.dataset.train_size]
        if not 0 < len(train) < len(whole):
            raise ConfigError("Too few questions are in two languages to train and score.")
        return train, [row for row in whole if max(row) >= self.dataset.train_size]

    def _encode(self, candidates: list[list[str]], separator: str | None) -> np.ndarray:
        """[examples, candidates, length], with no end token."""
        dataset, most, rows = self.dataset, max(map(len, candidates)), []
        for index, (example, texts) in enumerate(zip(dataset.examples, candidates, strict=True)):
            gap = _separator(dataset, example) if separator is None else separator
            encoded = [dataset.tokenizer.encode(gap + x, add_special_tokens=False) for x in texts]
            needed = dataset.prompt_lengths[index] + max(map(len, encoded))
            if needed > dataset.max_length:
                raise ConfigError(
                    f"In {example.origin}: with a candidate it needs {needed:,} tokens, and the "
                    f"limit is {dataset.max_length:,}."
                )
            rows += encoded + [[]] * (most - len(texts))
        if (size := len(rows) * max(map(len, rows))) > MAX_TOKENS:
            raise ConfigError(
                f"Padded to the longest, the candidates have {size:,} tokens, and the limit is "
                f"{MAX_TOKENS:,}."
            )
        return pad_right(rows).reshape(len(candidates), most, -1)


cached_questions = derived(Questions)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _language(example: Example) -> str:
    for name in ("question_id", "language"):
        if example.given(name) is None:
            raise ConfigError(f"In {example.origin}: there is no {name}.")
    return _language_name(example.text("language"))


def _language_name(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _candidates(example: Example) -> list[str]:
    texts = [text.strip() for text in example.texts("candidates", "candidate")]
    if not (2 <= len(texts) <= MAX_CANDIDATES and all(texts)):
        raise ConfigError(
            f"In {example.origin}: there must be 2 to {MAX_CANDIDATES} candidates, none blank."
        )
    return texts


def _right_one(example: Example, candidates: list[str]) -> int:
    if example.answer is None:
        return -1
    if _normal(example.answer) not in (texts := [*map(_normal, candidates)]):
        raise ConfigError(
            f"In {example.origin}: the answer {example.answer!r:.60} is none of the candidates."
        )
    return texts.index(_normal(example.answer))


def _separator(dataset: TokenizedDataset, example: Example) -> str:
    """A space where a candidate continues a sentence of a script that has them."""
    prompt = dataset.prompt_of(example)
    is_chat = dataset.tokenizer.has_chat_template if dataset.chat is None else dataset.chat
    if not (isinstance(prompt, str) or dataset.tokenizer.is_legacy) and is_begun(prompt):
        prompt, is_chat = prompt[-1]["content"] or " ", False
    if is_chat or not isinstance(prompt, str) or dataset.is_terse or prompt[-1].isspace():
        return ""
    letter = next((x for x in reversed(prompt) if x.isalpha()), " ")
    return "" if unicodedata.name(letter, "").startswith(_SCRIPTS_WITHOUT_SPACES) else " "
