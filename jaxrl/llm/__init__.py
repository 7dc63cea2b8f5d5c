"""Language models: a decoder, its checkpoints, and sampling."""

from jaxrl.llm.architecture import Architecture, RotaryScaling
from jaxrl.llm.checkpoint import load_model, save_model
from jaxrl.llm.decoder import Decoder
from jaxrl.llm.generation import generate, pad_left
from jaxrl.llm.sampler import Completions, sample
from jaxrl.llm.token_distribution import Sampling
from jaxrl.llm.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Architecture",
    "Completions",
    "Decoder",
    "RotaryScaling",
    "Sampling",
    "Tokenizer",
    "generate",
    "load_model",
    "load_tokenizer",
    "pad_left",
    "sample",
    "save_model",
]
