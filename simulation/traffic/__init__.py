"""The requests to simulate: generated, given inline, or read from a file. Needs no Django."""
