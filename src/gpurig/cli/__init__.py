"""One lazily imported module per command, and the rendering."""
