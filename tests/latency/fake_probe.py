"""Stands in for `python -m profiling.probe`. FAKE_PROBE says how it goes wrong."""

import json
import os
import sys
from pathlib import Path

from tests.latency.made_up import SGLANG, results, trace

command, path, *options = sys.argv[1:]
given, fault = json.loads(Path(path).read_text()), os.environ.get("FAKE_PROBE")

if command == "trace":
    flags = dict(option.partition("=")[::2] for option in options)
    size, eager = int(flags.get("--tensor-parallel-size", 1)), "--enforce-eager" in flags
    if fault == "killed":
        os._exit(137)
    if given["model_type"] != "tiny" or size == 8:
        sys.exit("Some warning\nThe engine cannot build this")
    if fault == "broken":
        sys.exit("ModuleNotFoundError: No module named 'sgl_kernel'")
    engine = SGLANG if "--engine=sglang" in options else {}
    hidden = given.get("hidden_size", 1024)
    print(json.dumps(trace(hidden=hidden, size=size, enforce_eager=eager, **engine)))
else:
    lines = results(given, run=f"run-{os.getpid()}")
    if fault == "failure":
        lines[1] = {**lines[1], "type": "failed", "error": "out of memory"}
    for number, line in enumerate(lines):
        if fault == "crash" and number == 4:
            print(json.dumps(line)[:50], end="", flush=True)
            os._exit(139)
        print(json.dumps(line), flush=True)
