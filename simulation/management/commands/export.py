"""`dooly export`"""

import lzma
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import CommandError

from dooly_web.command import DatabaseCommand
from profiling.costs.configuration import Configuration, combinations
from profiling.costs.coverage import availability, with_default_backend
from profiling.costs.engines import VLLM
from profiling.costs.errors import CannotAnswer
from profiling.costs.formats import ESTIMATED
from profiling.latency.exchange import llmservingsim, packing, vidur
from profiling.latency.exchange.roles import Roles
from profiling.latency.tracing import ensure_trace
from profiling.runner.management import flags

TABLES = {"vidur": vidur.files, "llmservingsim": llmservingsim.files}


class Command(DatabaseCommand):
    help = "Write the latency database as a bundle, or a model's times for another simulator."

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("path", type=Path, metavar="PATH", help="a bundle's file, or the tables' folder")
        add("--format", choices=["bundle", *TABLES], default="bundle", help="default: bundle")

        about = "Tables need one. For a bundle, they are traced first if need be."
        group = parser.add_argument_group("configurations", about)
        add = group.add_argument
        add("--model", nargs="+", action="extend")
        add("--gpu", nargs="+", action="extend")
        flags.add_engine(group)
        add("--host-cpu", metavar="CPU", help="a profiled one; default: as in a prediction")
        flags.add_settings(group)

    def handle(self, *, path: Path, format: str, **options: Any) -> None:
        chosen = {name: options[name] for name in ("model", "gpu") if options[name]}
        chosen |= flags.given_settings(options)
        single = ("engine", "engine_version", "host_cpu")
        chosen |= {name: [options[name]] for name in single if options[name]}
        if format in TABLES and options["engine"] not in (None, VLLM.name):
            raise CommandError(
                f"--format {format} is for a simulator of vLLM's steps, which SGLang's times "
                "would mislead. Export a bundle, and read it with StepModel.",
                returncode=2,
            )
        if (chosen or format in TABLES) and not {"model", "gpu"} <= chosen.keys():
            raise CommandError("Name both a --model and a --gpu.", returncode=2)
        several = [name for name in chosen if chosen[name][1:] and name != "tensor_parallel_size"]
        if format in TABLES and several:
            flag = several[0].replace("_", "-")
            raise CommandError(f"--format {format} takes one --{flag}.", returncode=2)
        try:
            asked = [self.prepared(each) for each in combinations(chosen)] if chosen else []
            if format in TABLES:
                tables = TABLES[format]([Roles(each) for each in dict.fromkeys(asked)])
                for name, text in tables.items():
                    self.write(path / name, text.encode())
                return
            packed = packing.pack()
        except CannotAnswer as error:
            raise CommandError(error) from None
        self.write(path, lzma.compress(packed.model_dump_json().encode(), preset=3))
        points = sum(len(sweep.points) for run in packed.runs for sweep in run.sweeps)
        self.stdout.write(f"Models: {len(packed.models):,}. Points: {points:,}.")

    def prepared(self, settings: dict[str, Any]) -> Configuration:
        configuration = Configuration.of(**settings)
        ensure_trace(configuration)
        if "attention_backend" not in settings:
            configuration = with_default_backend(configuration)
        if (found := availability(configuration)).status == ESTIMATED:
            self.stderr.write(f"{configuration} is estimated: {found.reason}")
        return configuration

    def write(self, path: Path, data: bytes) -> None:
        """A failure leaves an earlier export as it was."""
        if path.is_dir() or (path.exists() and not path.is_file()):
            raise CommandError(f"Cannot write {path}: it is not a plain file.")
        draft = path.with_name(f"{path.name}.part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
        self.stdout.write(f"Wrote {path}")
