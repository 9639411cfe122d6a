"""Other trainers' flags and hooks, translated at the edge."""
