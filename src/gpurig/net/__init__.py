"""Mirrors, indexes and HTTP."""
