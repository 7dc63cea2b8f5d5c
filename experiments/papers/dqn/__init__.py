"""Deep Q-learning, with double and with plain targets."""
