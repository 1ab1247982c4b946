"""Reads runs and decides what follows. It writes nothing."""
