"""Sampling through vLLM: a stand-in for its server, and measurements against the real one."""
