"""DoPR, which trains on one chosen prompt a step."""
