"""What becomes of saved tensors: packing by hooks, recomputing, and offloading."""
