"""The few records and errors that every part shares."""
