"""The simulator: events, replica groups, routers, step times and metrics, for any engine."""
