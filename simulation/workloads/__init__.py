"""Uploaded traces: their rows, pages and API."""
