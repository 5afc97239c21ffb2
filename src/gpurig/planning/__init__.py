"""A choice becomes a plan: steps, and the reasons for it. No I/O."""
