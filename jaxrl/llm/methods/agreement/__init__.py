"""The agreement penalty of "How RLHF Amplifies Sycophancy" (arXiv 2602.01002)."""
