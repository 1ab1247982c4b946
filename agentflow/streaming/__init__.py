"""Follows runs' logs over HTTP, for the API's event streams and for chats."""
