"""Shared test utilities: operand generators, reference results and access to the dispatcher."""
