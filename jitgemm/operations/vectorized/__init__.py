"""A traced function of one item, run on a batch."""
