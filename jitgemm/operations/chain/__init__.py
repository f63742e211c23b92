"""`einsum` and `multi_dot`: a list of products and copies, run block by block."""
