"""One module for each kind of row. Each docstring on a handler is its description in the OpenAPI schema."""
