"""Finds a deployment's capacity, and the best configuration under an SLO. Needs no Django."""
