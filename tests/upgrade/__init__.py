import json
import lzma
from pathlib import Path

# Written by make_database.py.
RELEASED = json.loads(lzma.decompress(Path(__file__).with_name("0d55fc3.json.xz").read_bytes()))
