"""Benchmarks of jconv beside plain `jax.lax`, PyTorch and ONNX Runtime."""
