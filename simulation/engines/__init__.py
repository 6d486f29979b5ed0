"""A folder for each engine: its settings, start-up, scheduler and command line."""
