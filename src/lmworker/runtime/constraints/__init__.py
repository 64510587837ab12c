"""Constrained output and forced tool calls, on llguidance."""
