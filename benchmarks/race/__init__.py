"""Our GRPO beside TRL's: held-out reward against answers sampled, KL and the seconds of the whole process."""
