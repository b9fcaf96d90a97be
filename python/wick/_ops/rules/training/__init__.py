"""Normalisation, losses and optimizer steps."""
