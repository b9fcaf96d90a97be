"""Ops that compute each result from the elements at its position."""
