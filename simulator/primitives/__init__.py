"""The device's instruction set, one family to a module."""
