"""The optimiser. A pass is a function from a program to one that gives the same answers."""
