"""Formulations in `jax.lax`. They define the ops, and run on every platform."""
