"""The decoder, its tokenizer, and checkpoints in the layout of the Hugging Face hub."""
