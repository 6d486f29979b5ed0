"""A small description of a trace that generates traffic like it, and holds none of its rows."""
