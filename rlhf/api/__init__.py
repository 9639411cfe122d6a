"""A function for each command. `rlhf/__init__.py` gives them their public names."""
