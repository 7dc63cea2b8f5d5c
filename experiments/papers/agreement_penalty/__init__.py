"""The agreement penalty, and the reward model that it corrects."""
