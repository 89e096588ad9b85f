"""Readings: the number that several views show together."""
