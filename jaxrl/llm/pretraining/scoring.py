"""A model's loss on held-out text, which is read in consecutive windows."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Mean, Policy, activity, checked
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.metrics import Tallies, as_tallies, to_numbers
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.pretraining import passes
from jaxrl.llm.pretraining.corpus import Corpus
from jaxrl.llm.pretraining.tokens import TokenStream, tokenize_corpus
from jaxrl.llm.training import sizing
from jaxrl.llm.training.policy import LanguagePolicy

# Longer than most windows, whose context the start of a stretch cuts short.
_STRETCH_BYTES = 8_000


def scored_targets(
    corpus: Corpus, stream: TokenStream, eval_bytes: int, takes_rest: bool = False
) -> list[range]:
    """Those that training evaluates on, or as many after them for the policy that they chose.

    They are the first bytes of equal parts of the text, so they cover all of its sources and are
    the same text for every tokenizer. With `takes_rest`, that policy gets all the others.
    """
    if eval_bytes >= stream.num_bytes:
        if not corpus.is_unseen:
            return [range(len(stream))]
        raise ConfigError(
            f"The best policy is chosen on eval_bytes={eval_bytes} of held-out text and scored on "
            f"other text, but {corpus.origin} holds out only {stream.num_bytes}. Set "
            f"eval_bytes={max(stream.num_bytes // 2, 1)}, or hold out more."
        )
    count = max(eval_bytes // _STRETCH_BYTES, 1)
    offsets = np.arange(count) * stream.num_bytes // count
    starts, stops, seconds = stream.tokens_in(offsets + eval_bytes // count * np.c_[:3])
    starts[0] = 0
    stops, ends = np.maximum(stops, starts + 1), np.r_[starts[1:], len(stream)]
    if corpus.is_unseen:
        starts, stops = stops, ends if takes_rest else np.clip(seconds, stops + 1, ends)
    return list(map(range, starts, stops))


def windows_of(stretches: Sequence[range], length: int) -> np.ndarray:
    """[N, 2]: the first target of each window, and how many of its targets are scored."""
    return np.array([(x, min(own.stop - x, length)) for own in stretches for x in own[::length]])


def score(
    model: Decoder, stream: TokenStream, scored: np.ndarray, length: int, most: int
) -> Tallies:
    """Of what `windows_of` gives, in passes of at most `most` windows."""
    size = passes.pass_size(len(scored), most, sharding.data_size(model.mesh))
    sums, num_bytes, tokens = list[jax.Array](), 0, float(scored[:, 1].sum())
    with activity.working("Computing the loss", len(scored), "windows") as advance:
        for part in np.split(scored, range(size, len(scored), size)):
            [windows] = passes.read(stream, part[:, 0], length, size)
            mask = np.arange(length) < np.pad(part[:, 1], (0, size - len(part)))[:, None]
            num_bytes += int(np.asarray(windows.num_bytes).sum(where=mask))
            sums.append(
                jax.block_until_ready(passes.summed_loss(model, windows._replace(mask=mask)))
            )
            advance(len(part))
    nats = jnp.stack(sums).sum()
    loss = nats / tokens
    return as_tallies(
        {
            "eval/loss": loss,
            "eval/perplexity": jnp.exp(loss),
            "eval/bits_per_byte": Mean(total=nats / math.log(2), weight=jnp.float32(num_bytes)),
            "eval/tokens": jnp.float32(tokens),
        }
    )


def score_saved(policy: Policy, corpus: Corpus, request: EvalRequest) -> Scores:
    """On up to `episodes` windows, spread over all held-out text that has not chosen the policy."""
    if not isinstance(corpus, Corpus):
        raise ConfigError(
            "A pretrained model's run is scored on a corpus. For a text task, use "
            "--model=WORKDIR/models/run_N."
        )
    if not (isinstance(policy, LanguagePolicy) and policy.architecture.causal):
        raise ConfigError(f"{corpus.origin} is a corpus, and this policy predicts no next token.")
    model, length = policy.model, request.options["sequence_length"]
    stream = tokenize_corpus(corpus, policy.tokenizer).held_out
    stretches = [range(len(stream))]
    if corpus.is_unseen:
        stretches = scored_targets(corpus, stream, request.options["eval_bytes"], takes_rest=True)
    scored = windows_of(stretches, length)
    count = min(checked("episodes", request.episodes, int, minimum=1), len(scored))
    scored = scored[np.arange(count) * len(scored) // count]
    most = passes.worthwhile(sizing.scored_at_once(model, length)[1], model.architecture, length)
    with activity.shown(request.settings.get("progress", False)):
        scores = score(model, stream, scored, length, most)
    heading = f"{request.metric} on {scored[:, 1].sum():,} of {len(stream):,} held-out tokens"
    return Scores(metrics=to_numbers(scores), heading=heading)
