"""Demo: a shop that reserves stock and asks a manager about large orders."""
