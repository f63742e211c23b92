"""The containers that operands come in: arrays of other libraries, and prepacked weights."""
