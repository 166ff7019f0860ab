"""The library calls behind the commands. Each returns a result."""
