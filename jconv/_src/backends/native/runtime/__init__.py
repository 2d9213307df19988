"""Compile routines, and run programs of them from XLA."""
