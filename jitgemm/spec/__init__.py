"""The specification of a product: shapes, broadcasting, dtypes and cost. Nothing here compiles."""
