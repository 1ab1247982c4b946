"""Demo: supplier invoices are approved and paid once, through an unreliable gateway."""
