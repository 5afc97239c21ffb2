"""One module per job: the I/O around the pure core, shared by the commands and the library."""
