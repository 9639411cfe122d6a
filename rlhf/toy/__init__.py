"""The collapse, reproduced offline on a tiny model."""
