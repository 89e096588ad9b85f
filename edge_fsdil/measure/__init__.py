"""Accuracy protocols, latency, power and device checks."""
