"""GAS: asynchronous training with a curriculum."""
