"""Will this run here? The binaries answer."""
