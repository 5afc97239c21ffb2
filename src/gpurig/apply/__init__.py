"""Carry a plan out, with a journal from which it can be resumed or undone."""
