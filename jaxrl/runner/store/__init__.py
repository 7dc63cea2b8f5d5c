"""Stage 4: the results of a sweep, in memory and in its directory."""
