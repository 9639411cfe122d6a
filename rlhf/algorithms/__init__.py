"""How scored answers become a gradient: pure tensor functions, and one short file for each algorithm."""
