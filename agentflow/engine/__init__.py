"""Moves runs. Every transaction lives here, and none of it is public."""
