"""Times a signature at the sizes that its latency model needs."""
