"""What is wrong with a machine and an environment, how to mend it, and how to report it."""
