"""Macrokernels with constant sizes and strides, for plans and hot shapes."""
