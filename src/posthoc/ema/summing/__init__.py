"""The engine that makes weighted sums of stored tensors."""
