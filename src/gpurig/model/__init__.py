"""Frozen types and pure helpers. No I/O."""
