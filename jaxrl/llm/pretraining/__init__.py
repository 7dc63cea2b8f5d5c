"""Training a language model from scratch on a corpus."""
