"""Flow models, which MFPO, GoRL and RFO share."""
