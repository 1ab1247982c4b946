"""The locked transaction in which a top-level run and its children change."""
