"""The compiled loops. Each is built separately, for one dtype or for all, and calls the others through a table."""
