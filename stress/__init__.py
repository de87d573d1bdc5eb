"""Stress scenarios: ``python -m stress --list``."""
