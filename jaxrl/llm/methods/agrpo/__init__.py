"""Policy gradients for masked diffusion models."""
