"""Step, guard, record, checkpoint, roll back and finish, for any task."""
