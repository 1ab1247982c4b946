"""Turns graphs and values into markup. Nothing here makes a query or reads a clock."""
