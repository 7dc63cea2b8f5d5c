"""One trainer for language models, and the components that a method can replace.

From the bottom up: `rows` and `dataset` hold tokens; `decoding`, `updates` and `evaluation` are
functions of those; `context` binds them to a trainer's `config` and `base_model`; `components`
are GRPO's interfaces; and `trainer`, `supervised`, `grpo` and `diffusion` are the algorithms.
"""
