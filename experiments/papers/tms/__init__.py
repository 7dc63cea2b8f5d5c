"""TMS, which learns from a teacher's checkpoints."""
