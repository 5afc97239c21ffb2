"""Recreate an environment, perhaps with another Python."""
