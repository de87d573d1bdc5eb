"""The built-in ops: their table of rules, their functions, and the methods of Tensor."""
