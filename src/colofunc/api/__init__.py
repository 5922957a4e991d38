"""The public calls: transformed functions, placed tensors and runners."""
