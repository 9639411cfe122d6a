"""What one step is, and the work behind each command."""
