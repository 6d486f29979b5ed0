"""The serving engines, and the words in which each differs from the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from profiling.costs.errors import CannotAnswer


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    backends: tuple[str, ...]  # The first is its choice on Hopper.
    block_size: int  # Its default.
    fp8: str  # Its name for an 8-bit KV cache.
    install: str  # How to give Dooly this engine.
    own_names: Mapping[str, str] = field(default_factory=dict)  # Where they are not vLLM's.

    def setting(self, name: str) -> str:
        """Its own name for the setting that vLLM calls `name`."""
        return self.own_names.get(name, name)

    def preferred_backends(self, compute_capability: int, catalog_default: str) -> list[str]:
        """Its first choice on a GPU comes first. The catalog holds vLLM's."""
        if self == VLLM:
            return list(dict.fromkeys(filter(None, [catalog_default, *self.backends])))
        # On Blackwell SGLang prefers trtllm_mha, which is not modelled.
        first, *others = self.backends
        return [first, *others] if compute_capability // 10 == 9 else [*others, first]

    def check_backend(self, backend: str) -> None:
        if backend in self.backends:
            return
        owner = next((each for each in ENGINES.values() if backend in each.backends), None)
        whose = f"{backend} is {owner.title}'s. " if owner else ""
        raise CannotAnswer(
            f"{whose}{self.title}'s attention backends are {', '.join(self.backends)}.",
            "attention_backend",
        )


VLLM = Engine(
    name="vllm",
    title="vLLM",
    backends=("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    block_size=16,
    fp8="fp8",
    install="Install it with: pip install vllm==0.26.0",
)
SGLANG = Engine(
    name="sglang",
    title="SGLang",
    backends=("fa3", "flashinfer", "triton"),
    block_size=1,
    fp8="fp8_e4m3",
    install="Install it in an environment of its own, and name that Python in DOOLY_SGLANG_PYTHON.",
    own_names={
        "block_size": "page_size",
        "max_model_len": "context_length",
        "max_num_batched_tokens": "chunked_prefill_size",
        "max_num_seqs": "max_running_requests",
        "gpu_memory_utilization": "mem_fraction_static",
        "num_gpu_blocks_override": "max_total_tokens",
    },
)
ENGINES: Mapping[str, Engine] = {each.name: each for each in (VLLM, SGLANG)}
EVERY_BACKEND = tuple(backend for each in ENGINES.values() for backend in each.backends)


def engine_named(name: str) -> Engine:
    if name not in ENGINES:
        raise CannotAnswer(f"Unknown engine {name!r}. Known: {', '.join(ENGINES)}.", "engine")
    return ENGINES[name]


def release(name: str, version: str | None = "") -> str:
    """For people, such as "SGLang 0.5.17"."""
    title = ENGINES[name].title if name in ENGINES else name
    return f"{title} {version}" if version else title
