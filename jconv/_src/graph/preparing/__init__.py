"""Prepare weights that are arguments once, for all the calls that pass the same arrays."""
