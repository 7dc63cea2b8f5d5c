"""Methods that differentiate the simulator: SHAC and RFO."""
