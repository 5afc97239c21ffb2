"""Enumerate the builds, judge each with `fit`, rank them, and keep the reasons. No I/O."""
