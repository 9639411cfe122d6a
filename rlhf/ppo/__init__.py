"""The maths of PPO, as functions of tensors and numbers."""
