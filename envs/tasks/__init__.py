"""The built-in control tasks."""
