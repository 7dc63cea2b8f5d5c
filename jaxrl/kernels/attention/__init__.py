"""Softmax attention whose memory is linear in the length, forward and backward."""
