"""V0, which allocates rollouts by a value model."""
