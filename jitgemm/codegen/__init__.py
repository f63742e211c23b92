"""Generators of LLVM vector code: the microkernel, copies, conversions and epilogues."""
