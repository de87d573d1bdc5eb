"""The built-in ops: their table of rules, and their functions."""
