"""The admin's lists. Rows are read-only: every change is a verb."""
