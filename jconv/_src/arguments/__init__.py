"""Checks of the caller's arguments, and their canonical forms."""
