"""PAVE and CAPS, which smooth the actions of SAC and TD3."""
