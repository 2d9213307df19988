"""The list of algorithms, and the choice among them."""
