"""Small stand-ins for reasoning RL, whose right answers are longer and more regular than the usual ones."""
