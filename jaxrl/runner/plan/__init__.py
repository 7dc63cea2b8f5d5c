"""Stage 1: which runs to train, and whether they continue a stored sweep."""
