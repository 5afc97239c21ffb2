"""Prove an environment with a real computation, in a child process."""
