"""AGRPO and diffu-GRPO, for masked diffusion models."""
