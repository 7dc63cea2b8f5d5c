"""How Tumma, Loo and Rus (arXiv 2604.21100) train their models of 340M weights."""

from jaxrl import llm
from jaxrl.llm.models.architecture import Mixer

TOKENS = 15_000_000_000
VOCABULARY = 32_000

_WARM_UP_TOKENS = 500_000_000


def paper_recipe(mixer: Mixer, tokenizer: str | None = None) -> llm.Pretrain:
    """Train it for `TOKENS` steps. The paper's sizes need a tokenizer of `VOCABULARY` tokens.

    The paper states neither the SwiGLU's width, which is the usual one that gives its count of
    weights, nor Adam's betas.
    """
    architecture = llm.Architecture(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        mlp_size=2816,
        num_layers=24,
        num_heads=8,
        mixer=mixer,
        output_gate=mixer.endswith("kda"),
    )
    return llm.Pretrain(
        architecture=architecture,
        tokenizer=tokenizer,
        dtype="bfloat16",
        sequence_length=2048,
        batch_size=256,
        learning_rate=4e-4,
        ramp_steps=_WARM_UP_TOKENS,
        decay_steps=TOKENS,
        final_rate_fraction=0.1,
        weight_decay=0.01,
        max_grad_norm=1.0,
        eval_bytes=1_000_000,
    )
