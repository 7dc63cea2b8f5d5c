"""Stage 3: the host loop that trains, logs and saves each batch."""
