"""The compiler, its disk cache, C structs and scalar intrinsics."""
