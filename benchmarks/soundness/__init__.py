"""Whether the trainer hands back ruined models, and what its guards cost, judged from outside it."""
