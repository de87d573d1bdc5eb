"""Two ways to keep fewer saved tensors in memory: recomputing, and offloading."""
