"""The two stages before RL: fine-tuning, and training a reward model."""
