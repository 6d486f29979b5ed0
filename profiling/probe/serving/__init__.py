"""What is the same for every running engine: serving, recording, and timing the host."""
