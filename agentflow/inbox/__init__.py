"""The staff inbox, and the parts of it that the admin shares."""
