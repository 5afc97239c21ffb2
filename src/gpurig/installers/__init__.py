"""uv and rattler, driven for a Platform: resolve to locked files, and unpack those into a staging folder."""
