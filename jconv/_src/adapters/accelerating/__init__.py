"""The one added line: `enable`, and `accelerate` on a function or a model."""
