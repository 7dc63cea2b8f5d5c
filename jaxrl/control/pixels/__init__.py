"""SAC from pixels, and the losses that train its encoder."""
