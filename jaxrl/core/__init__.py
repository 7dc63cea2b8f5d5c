"""The protocols and records that every other layer builds on."""
