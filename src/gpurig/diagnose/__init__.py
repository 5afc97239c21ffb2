"""Turn logs and evidence into findings."""
