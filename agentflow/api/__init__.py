"""The REST API. Its routes are public; nothing in this package is."""
