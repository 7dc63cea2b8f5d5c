"""The files of a run directory: their formats, and the checks that they are whole."""
