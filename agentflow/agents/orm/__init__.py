"""Structured queries over listed sources: their shape, what they may read, and how they become querysets."""
