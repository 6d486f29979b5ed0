"""How vLLM divides a GPU's memory at start-up. What is left over becomes the KV cache."""

from simulation.engines.startup import GIB, MemoryBudget, ModelOnGpu
from simulation.engines.vllm.graphs import capture_sizes
from simulation.engines.vllm.settings import SchedulerSettings

# What CUDA and its libraries allocate outside PyTorch while the model loads and first runs.
LIBRARY_BYTES = 0.22 * GIB
# The device memory of a CUDA graph, and of each kernel in it, as measured on an H100.
GRAPH_BYTES, KERNEL_BYTES = 105_000, 3_500


def memory_budget(
    model: ModelOnGpu, settings: SchedulerSettings, utilization: float
) -> MemoryBudget:
    """Follow the engine's profiling pass: compiling, the largest step, sampling for most requests.

    This is a first start. With its compiled model on disk, vLLM may find a little more room.
    """
    trace, tokens = model.trace, settings.max_num_batched_tokens
    body = tokens * trace.activation_bytes_per_token
    head = settings.max_num_seqs * max(
        trace.activation_bytes_per_request, model.sampler_bytes_per_request
    )
    compiler = trace.compiler_bytes + tokens * trace.compiler_bytes_per_token
    workspace = tokens * trace.workspace_bytes_per_token  # Kept for good, so it adds to either.
    return MemoryBudget(
        total=model.gpu.memory_bytes,
        utilization=utilization,
        weights=trace.weight_bytes,
        activations=max(max(body, head) + workspace, compiler),
        overhead=LIBRARY_BYTES + _graph_bytes(model, settings),
    )


def _graph_bytes(model: ModelOnGpu, settings: SchedulerSettings) -> float:
    """Only the V1 model runner sets memory aside for its CUDA graphs."""
    trace, sizes = model.trace, capture_sizes(settings)
    if trace.model_runner != "v1" or not sizes:
        return 0
    decode_sizes = [size for size in sizes if size <= settings.max_num_seqs]
    shared_pool = sizes[-1] * trace.activation_bytes_per_token
    kernels = sum(entry["calls"] for entry in trace.operations if entry["stage"] == "body")
    whole = max(GRAPH_BYTES + kernels * KERNEL_BYTES, 2**20)  # vLLM counts no less for a size
    in_pieces = whole + trace.num_layers * GRAPH_BYTES
    return shared_pool + len(sizes) * in_pieces + len(decode_sizes) * whole
