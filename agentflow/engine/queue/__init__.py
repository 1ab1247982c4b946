"""What is due, who has it, and how workers hear of it."""
