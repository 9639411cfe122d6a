"""Whole runs on two nodes, which are network namespaces of this machine, and what losing one costs."""
