"""How each engine starts: its defaults, its memory, its refusals and its command."""
