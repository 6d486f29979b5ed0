"""Traces a folder of configs into the file of models that Dooly ships.

python -m profiling.probe.catalog FOLDER OUT.jsonl.xz [--engine ENGINE]
"""

import argparse
import json
import lzma
import sys
from pathlib import Path

from profiling.costs.configuration import SETTINGS
from profiling.probe import Json, engines
from profiling.probe.errors import describe_error

_LARGE_BYTES = 50 * 2**30  # a model this large is also traced for 2, 4 and 8 GPUs
_NOT_ARCHITECTURE = {"_name_or_path", "auto_map", "transformers_version", "task_specific_params"}


def entry(name: str, config: Json, engine: str = engines.DEFAULT) -> Json:
    trace_model = engines.Adapter(engine).trace
    config = {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE}
    try:
        traces = [trace_model(config)]
    except Exception as error:
        return {"name": name, "config": config, "error": describe_error(error)}
    is_large = traces[0]["memory"]["weight_bytes"] > _LARGE_BYTES
    sizes = (2, 4, 8) if is_large else (2,)
    variants: list[Json] = [{"tensor_parallel_size": n} for n in sizes]
    if SETTINGS["enforce_eager"].is_of(engine):
        variants.append({"enforce_eager": True})
    for variant in variants:
        try:
            traces.append(trace_model(config, **variant))
        except Exception as error:
            print(f"{name} with {variant}: {describe_error(error)}", file=sys.stderr)
    return {"name": name, "config": config, "traces": traces}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds configs named ORG--MODEL.json")
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", choices=engines.NAMES, default=engines.DEFAULT)
    options = parser.parse_args()
    engines.Adapter(options.engine).prepare()
    with lzma.open(options.out, "wt") as out:
        for path in sorted(options.folder.glob("*.json")):
            name, config = path.stem.replace("--", "/"), json.loads(path.read_bytes())
            line = entry(name, config, options.engine)
            print(line["name"], line.get("error", "traced"), file=sys.stderr)
            print(json.dumps(line, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
