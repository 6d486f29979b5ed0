"""The plan that tells the probe which engine to start and which requests to send it."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from profiling.costs.formats import Operation
from profiling.costs.names import model_for
from profiling.costs.quantization import stored_as
from profiling.costs.roofline import weight_bits
from profiling.costs.stores import default_store
from profiling.costs.weight_formats import Weights
from simulation.acceptance import speculation_of
from simulation.core.sessions import Sessions
from simulation.core.structs import Ints
from simulation.core.workload import NO_ADAPTER, NO_PREFIX, Workload
from simulation.deployment import Launch
from simulation.inputs import BadInput
from simulation.validation.formats import Json


def make_plan(deployment: Launch, runs: Mapping[str, Workload], time_steps: bool) -> Json:
    config = deployment.config
    longest = deployment.settings.longest_request
    args = config.engine_args.model_dump(exclude_none=True)
    if not any(map(_is_fp8_product, deployment.trace.parsed_operations)):
        args["load_format"] = "dummy"  # Only FP8 weights are given values like a checkpoint's.
    args.pop("language_model_only", None)  # The probe says so itself.
    return {
        "format": "dooly-record-plan",
        "version": 1,
        "model": config.model,
        "config": _checkpoint_config(deployment),
        "gpu": config.gpu,
        "device_names": deployment.gpu.device_names,
        "engine": config.engine,
        "engine_version": config.engine_version,
        "attention_backend": config.attention_backend,
        "sampling": deployment.trace.sampler(config.sampling_name),
        # All of them, as the engine's defaults differ with how it is started.
        "engine_args": args,
        **_speculation(deployment),
        "time_steps": time_steps,
        "runs": {name: _run(name, workload, longest) for name, workload in runs.items()},
    }


def _is_fp8_product(operation: Operation) -> bool:
    return "load_format" in operation.varies_with and weight_bits(operation) == 8


def _speculation(deployment: Launch) -> Json:
    """Random weights accept no draft, so the engine is told how many to accept."""
    if not (own := speculation_of(deployment.config)):
        return {}
    length = 1 + sum(deployment.settings.drafting.acceptance)
    found = {"method": own.method, "drafts": own.drafts, "acceptance_length": round(length, 4)}
    if name := own.profiled["draft_model"]:
        found["config"] = model_for(name, default_store()).config
    return {"speculation": found}


def _checkpoint_config(deployment: Launch) -> Json:
    config, weights = deployment.trace.model.config, Weights(deployment.config.weight_format)
    return stored_as(config, weights) if deployment.trace.is_what_if else config


def _run(name: str, workload: Workload, longest: int) -> Json:
    if workload.hash_ids.size:
        raise BadInput(f"{name} shares prefixes by block hashes, which cannot be recorded.")
    if (found := (workload.input_tokens + workload.output_tokens).max()) > longest:
        raise BadInput(f"{name} has a request of {found:,} tokens; the engine takes {longest:,}.")
    requests, start_s = [], workload.arrival_s.min()
    order = np.argsort(workload.arrival_s, kind="stable")
    if sessions := workload.sessions:
        order = np.lexsort([sessions.session, sessions.starts_s(workload.arrival_s)])
    for index in order:
        request = {
            "arrival_s": round(float(workload.arrival_s[index] - start_s), 6),
            "input_tokens": int(workload.input_tokens[index]),
            "output_tokens": int(workload.output_tokens[index]),
        }
        if workload.prefix_id[index] != NO_PREFIX:
            request["prefix_id"] = int(workload.prefix_id[index])
            request["prefix_tokens"] = int(workload.prefix_tokens[index])
        if workload.adapter.size and workload.adapter[index] != NO_ADAPTER:
            request["adapter"] = int(workload.adapter[index])
        requests.append(request)
    if sessions:
        _add_waits(requests, workload, sessions, order)
    return {"concurrency": workload.concurrency, "requests": requests}


def _add_waits(requests: list[Json], workload: Workload, sessions: Sessions, order: Ints) -> None:
    """A `session_id` is of turns that each hold the last. A `graph` has a client to itself."""
    places, has_context = order.argsort().tolist(), workload.has_context
    awaited: dict[int, set[int]] = defaultdict(set)
    for waiter, other in zip(sessions.waiters, sessions.awaited, strict=True):
        awaited[waiter].add(places[other])
    starts_s, latest = sessions.starts_s(workload.arrival_s), dict[int, int]()
    for place, (index, request) in enumerate(zip(order, requests, strict=True)):
        request["graph"], think_s = int(sessions.session[index]), float(sessions.think_s[index])
        if awaited[index] and (think_s or workload.arrival_s[index] == starts_s[index]):
            request |= {"think_s": think_s, "arrival_s": 0}
        elif think_s and workload.concurrency:
            request["think_s"] = think_s
        if workload.context_id is not None and has_context[index]:
            request["session_id"] = context = int(workload.context_id[index])
            awaited[index].discard(latest.get(context, -1))
            latest[context] = place
        if awaited[index]:
            request["after"] = sorted(awaited[index])
