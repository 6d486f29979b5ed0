"""From the bytes of a file to requests. `reading.read` is the way in."""
