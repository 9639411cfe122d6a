"""Sampling through vLLM's HTTP server, which is no dependency and may live in another environment."""
