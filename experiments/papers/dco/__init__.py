"""DCO, for consistency between languages."""
