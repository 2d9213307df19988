"""The routines that move and multiply values."""
