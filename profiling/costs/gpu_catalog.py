"""The GPUs that Dooly knows. A run's own reading of the memory replaces the figure here.

FLOPs are dense: half of what NVIDIA gives "with sparsity". Memory is what CUDA reports, which is
less than the label says. Prices are round starting values in US dollars, for an operator to edit.
"""

from typing import Any

GIB = 2**30

# vllm serve batches more on a GPU of 70 GiB or more, unless it is an A100.
_LARGE_BATCHES = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024}
_HOPPER_SXM = {
    "compute_capability": 90,
    "flops_per_s": 989.5e12,
    "fp8_flops_per_s": 1979e12,
    "nvlink": True,
    **_LARGE_BATCHES,
}

GPUS: dict[str, dict[str, Any]] = {
    "H100-SXM": {
        "device_names": ["NVIDIA H100 80GB HBM3"],
        "memory_bytes": round(79.18 * GIB),
        "bandwidth_bytes_per_s": 3.35e12,
        "price_per_hour": 2.5,
        "datasheet": "NVIDIA H100 Tensor Core GPU, SXM",
        **_HOPPER_SXM,
    },
    "H200-SXM": {
        "device_names": ["NVIDIA H200"],
        "memory_bytes": round(139.8 * GIB),
        "bandwidth_bytes_per_s": 4.8e12,
        "price_per_hour": 3.5,
        "datasheet": "NVIDIA H200 Tensor Core GPU, SXM",
        **_HOPPER_SXM,
    },
    "B200": {
        "device_names": ["NVIDIA B200"],
        "compute_capability": 100,
        "memory_bytes": round(178.35 * GIB),
        "bandwidth_bytes_per_s": 8e12,
        "flops_per_s": 2250e12,
        "fp8_flops_per_s": 4500e12,
        "nvlink": True,
        "price_per_hour": 5.5,
        "default_attention_backend": "FLASHINFER",
        "datasheet": "NVIDIA HGX B200, per GPU",
        **_LARGE_BATCHES,
    },
    "A100-SXM-80GB": {
        "device_names": ["NVIDIA A100-SXM4-80GB"],
        "compute_capability": 80,
        "memory_bytes": round(79.25 * GIB),
        "bandwidth_bytes_per_s": 2.039e12,
        "flops_per_s": 312e12,
        "nvlink": True,
        "price_per_hour": 1.5,
        "datasheet": "NVIDIA A100 Tensor Core GPU, 80 GB SXM",
    },
    "L40S": {
        "device_names": ["NVIDIA L40S"],
        "compute_capability": 89,
        "memory_bytes": round(44.39 * GIB),
        "bandwidth_bytes_per_s": 864e9,
        "flops_per_s": 362.05e12,
        "fp8_flops_per_s": 733e12,
        "price_per_hour": 1.0,
        "datasheet": "NVIDIA L40S",
    },
    "L4": {
        "device_names": ["NVIDIA L4"],
        "compute_capability": 89,
        "memory_bytes": round(22.03 * GIB),
        "bandwidth_bytes_per_s": 300e9,
        "flops_per_s": 121e12,
        "fp8_flops_per_s": 242.5e12,
        "price_per_hour": 0.5,
        "datasheet": "NVIDIA L4 Tensor Core GPU",
    },
    "RTX-4090": {
        "device_names": ["NVIDIA GeForce RTX 4090"],
        "compute_capability": 89,
        "memory_bytes": round(23.52 * GIB),
        "bandwidth_bytes_per_s": 1008e9,
        "flops_per_s": 165.2e12,
        "fp8_flops_per_s": 330.3e12,
        "price_per_hour": 0.4,
        "datasheet": "NVIDIA Ada GPU Architecture whitepaper, with FP32 accumulation",
    },
}
