"""Actor, critic, reward and reference models: load, forward, export."""
