"""Write LLVM IR from Python."""
