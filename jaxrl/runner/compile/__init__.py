"""Stage 2: batches that fit the hardware, and their compiled programs."""
