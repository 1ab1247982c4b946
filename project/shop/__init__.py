"""Demo: a shop whose orders are reserved, approved, charged and shipped, or else undone."""
