"""Ways to improve GRPO. Each is the parts of it that it replaces."""
