"""CoPro, for several objectives under constraints."""
