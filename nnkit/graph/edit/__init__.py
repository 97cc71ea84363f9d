"""Edits of a network's wiring, weights and settings."""
