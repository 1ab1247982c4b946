"""Demo: an employee uploads a quote, buyers and finance approve it, and the supplier confirms as a guest."""
