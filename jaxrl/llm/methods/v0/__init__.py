"""V0 (arXiv 2602.03584): the chance that any policy solves a prompt, from its track record."""
