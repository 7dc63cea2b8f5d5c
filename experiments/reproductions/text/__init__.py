"""Reproductions of methods for language models, each on a tiny model that SFT has started."""
