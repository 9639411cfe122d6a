"""The actor's answers with no floor, beside the reference's. Nothing here feeds a gradient."""
