"""The parts of examples/finetune.py: the model, its kernel in C, and its files."""
