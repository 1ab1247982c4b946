"""What a run can wait for, and how the wait ends."""
