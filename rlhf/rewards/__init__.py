"""Models, functions and services that score answers."""
