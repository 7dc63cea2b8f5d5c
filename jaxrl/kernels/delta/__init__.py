"""The delta rules: their chunk maths, a backend for each kind of device, and flax layers."""
