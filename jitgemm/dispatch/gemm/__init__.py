"""One batched product: bind its operands, look up or plan, and run."""
