"""Networks, distributions, normalisers and optimisers."""
