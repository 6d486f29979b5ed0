import json
import lzma
from functools import cache
from pathlib import Path


@cache
def left_by(release):
    """What make_home.py wrote with that commit's code."""
    return json.loads(lzma.decompress(Path(__file__).with_name(f"{release}.json.xz").read_bytes()))
