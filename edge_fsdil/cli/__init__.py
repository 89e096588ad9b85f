"""Thin Typer commands with Rich output."""
