"""What a task does with one tile: stage its inputs, pack weights, multiply, and store."""
