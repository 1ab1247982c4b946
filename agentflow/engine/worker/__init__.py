"""The threads and processes that claim runs."""
