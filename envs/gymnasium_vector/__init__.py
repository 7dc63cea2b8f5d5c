"""Gymnasium's environments as pure functions, stepped by a vector of host processes.

The state of an episode is its seed, its actions so far and a digest of all that it has shown. The
processes are a cache of environments by that digest, and an episode that they lack is replayed. So
a call may be dropped, repeated or made from another process, as JAX and checkpoints require.

`worker` and `spaces` run in those processes, which are forks and so cannot compute with JAX.
"""
