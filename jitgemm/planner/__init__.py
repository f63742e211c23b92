"""Pure functions from sizes and strides to a `GemmDescriptor`. They run as compiled code."""
