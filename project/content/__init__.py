"""Demo: articles are researched in parallel, drafted, reviewed and published."""
