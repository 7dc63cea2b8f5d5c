"""One trainer for language models, and the parts that a method can replace."""
