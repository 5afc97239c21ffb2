"""The facts, as data, and their loaders."""
