"""The autograd graph: its nodes, their hooks and packed tensors, and the modes of recording."""
