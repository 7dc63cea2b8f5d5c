"""What learners share: the collector, replay, returns, the training loops and evaluation."""
