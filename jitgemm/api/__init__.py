"""The public functions. Each passes its arguments to the compiled call path, and has a resolver for new types."""
