"""Selections: their rows, pages and API, and the workers that share a search."""
