"""The model checker and the sanitizer runs. See docs/verification.md."""
