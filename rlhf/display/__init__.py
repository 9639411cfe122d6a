"""What a person sees of the work, in a terminal or a notebook."""
