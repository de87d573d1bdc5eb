"""The autograd graph: its nodes, the modes it is recorded under, writes, and backward passes."""
