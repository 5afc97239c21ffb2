"""A host, a machine file or pasted output, read into a `Machine`."""
