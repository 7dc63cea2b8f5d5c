"""TSRL, which rewards win rates in a tournament."""
