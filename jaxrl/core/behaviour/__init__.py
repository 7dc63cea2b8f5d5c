"""The fingerprint of what a task and a user's own algorithm do, which ties a run to its problem."""
