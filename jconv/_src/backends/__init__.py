"""The code that carries out a plan."""
