"""Tournament-style rewards (Juneja et al., ICML 2026): win rates against fixed anchors."""
