"""PAMD, and the representations for SAC from pixels that it plugs into."""
