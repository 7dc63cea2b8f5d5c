"""The backend for Hopper GPUs, on Mosaic GPU. No other folder knows of that compiler."""
