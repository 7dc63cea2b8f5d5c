"""A model's loss on held-out text, which is read in consecutive windows."""

import math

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


def scored_targets(corpus: Corpus, stream: TokenStream, eval_bytes: int) -> range:
    """Those that training evaluates on, or as many after them for the policy that they chose."""
    stop = max(stream.tokens_in(eval_bytes), 1)
    if not corpus.is_unseen:
        return range(stop)
    if eval_bytes >= stream.num_bytes:
        raise ConfigError(
            f"The best policy is chosen on eval_bytes={eval_bytes} of held-out text and scored on "
            f"other text, but {corpus.origin} holds out only {stream.num_bytes}. Set "
            f"eval_bytes={max(stream.num_bytes // 2, 1)}, or hold out more."
        )
    return range(stop, max(stream.tokens_in(2 * eval_bytes), stop + 1))


def score(model: Decoder, stream: TokenStream, targets: range, length: int, most: int) -> Tallies:
    """Of each of these targets once, in passes of at most `most` windows."""
    starts = np.asarray(targets[::length])
    size = passes.pass_size(len(starts), most, sharding.data_size(model.mesh))
    sums, num_bytes = list[jax.Array](), 0
    with activity.working("Computing the loss", len(starts), "windows") as advance:
        for part in np.split(starts, range(size, len(starts), size)):
            [windows] = passes.read(stream, part, length, size)
            left = targets.stop - np.pad(part, (0, size - len(part)), constant_values=targets.stop)
            mask = np.arange(length) < left[:, None]
            num_bytes += int(np.asarray(windows.num_bytes).sum(where=mask))
            sums.append(
                jax.block_until_ready(passes.summed_loss(model, windows._replace(mask=mask)))
            )
            advance(len(part))
    nats = jnp.stack(sums).sum()
    loss = nats / float(len(targets))
    return as_tallies(
        {
            "eval/loss": loss,
            "eval/perplexity": jnp.exp(loss),
            "eval/bits_per_byte": Mean(total=nats / math.log(2), weight=jnp.float32(num_bytes)),
            "eval/tokens": jnp.float32(len(targets)),
        }
    )


def score_saved(policy: Policy, corpus: Corpus, request: EvalRequest) -> Scores:
    """On up to `episodes` windows of all held-out text that has not chosen the policy."""
    if not isinstance(corpus, Corpus):
        raise ConfigError(
            "A pretrained model's run is scored on a corpus. For a text task, use "
            "--model=WORKDIR/models/run_N."
        )
    if not (isinstance(policy, LanguagePolicy) and policy.architecture.causal):
        raise ConfigError(f"{corpus.origin} is a corpus, and this policy predicts no next token.")
    model, length = policy.model, request.options["sequence_length"]
    stream, first = tokenize_corpus(corpus, policy.tokenizer).held_out, 0
    if corpus.is_unseen:
        first = scored_targets(corpus, stream, request.options["eval_bytes"]).start
    count = checked("episodes", request.episodes, int, minimum=1)
    targets = range(first, len(stream))[: count * length]
    most = passes.worthwhile(sizing.scored_at_once(model, length)[1], model.architecture, length)
    with activity.shown(request.settings.get("progress", False)):
        scores = score(model, stream, targets, length, most)
    heading = f"{request.metric} on {len(targets):,} of {len(stream):,} held-out tokens"
    return Scores(metrics=to_numbers(scores), heading=heading)
