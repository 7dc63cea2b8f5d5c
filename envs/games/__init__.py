"""The built-in mean-field games."""
