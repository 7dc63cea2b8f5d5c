"""RFO and SHAC, which differentiate the simulator."""
