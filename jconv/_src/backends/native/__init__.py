"""Kernels that Python writes, LLVM compiles for this CPU, and XLA's threads run."""
