"""PPO with a memory."""
