"""Describing graphs and their state. Nothing here makes a query or reads a clock."""
