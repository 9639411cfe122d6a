"""What a model has taken up or dropped in training, and how much of its gain that buys."""
