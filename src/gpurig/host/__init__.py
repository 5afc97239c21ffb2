"""Read files and run commands, on this machine or under a root."""
