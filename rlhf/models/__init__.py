"""Actor, critic and reference: load and forward."""
