"""Ops that combine, order or count the elements along dimensions."""
