"""What JAX sees: linear ops, with their adjoints, batching and lowering."""
