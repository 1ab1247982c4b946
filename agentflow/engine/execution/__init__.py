"""Moves one claimed run."""
