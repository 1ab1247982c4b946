"""The command that runs all the demos."""
