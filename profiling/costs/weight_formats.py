"""The formats in which weights can be stored, and the operations that multiply by them.

The probe signs a checkpoint's own layers with these, and a what-if swaps one for another.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]

OWN, PLAIN = "auto", "bf16"  # The checkpoint's own format, and 16 bits.
_ALL_BUT_THE_HEAD = {"ignore": ["lm_head"]}


class Format(NamedTuple):
    title: str
    bits: int
    described: Json  # As the quantization_config of such a checkpoint.
    group_size: int = 0  # The usual number of a row's weights that share a scale.
    scale_bits: float = 0  # For each group, with its zero point.


def _compressed(packing: str, weights: Json, activations: Json | None) -> Json:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    method = {"quant_method": "compressed-tensors", "format": packing}
    return method | {"config_groups": {"group_0": group}} | _ALL_BUT_THE_HEAD


_FP8, _FP4 = ({"type": "float", "num_bits": bits, "symmetric": True} for bits in (8, 4))
FORMATS: Mapping[str, Format] = {
    PLAIN: Format("16-bit", 16, {}),
    "fp8_block": Format(
        "FP8 in 128 × 128 blocks",
        8,
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
        },
        group_size=128,
        scale_bits=32 / 128,
    ),
    "fp8": Format(
        "FP8 with a scale per tensor", 8, {"quant_method": "fp8", "activation_scheme": "static"}
    ),
    "fp8_channel": Format(
        "FP8 with a scale per channel",
        8,
        _compressed(
            "float-quantized",
            _FP8 | {"strategy": "channel"},
            _FP8 | {"strategy": "token", "dynamic": True},
        ),
    ),
    "nvfp4": Format(
        "NVFP4",
        4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16} | _ALL_BUT_THE_HEAD,
        group_size=16,
        scale_bits=8,
    ),
    "mxfp4": Format(
        "MXFP4",
        4,
        _compressed("mxfp4-pack-quantized", _FP4 | {"strategy": "group", "group_size": 32}, None),
        group_size=32,
        scale_bits=8,
    ),
    "awq": Format(
        "AWQ",
        4,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        group_size=128,
        scale_bits=20,
    ),
    "gptq": Format(
        "GPTQ",
        4,
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        group_size=128,
        scale_bits=16,
    ),
}


class Weights(NamedTuple):
    """How one layer's weights are stored. The other fields are for what is unusual in a format."""

    format: str = PLAIN
    group_size: int = 0  # -1: a whole row.
    activations: str = ""  # "dynamic" scales for per-tensor FP8, or left in "16-bit".

    @classmethod
    def named_in(cls, attrs: Mapping[str, Any]) -> "Weights":
        # Before experts had a weight_format, the only quantized ones were in block FP8.
        unnamed = "fp8_block" if attrs.get("method") == "Fp8MoEMethod" else PLAIN
        name = attrs.get("weight_format", unnamed)
        return cls(name, attrs.get("group_size", 0), attrs.get("activations", ""))

    @property
    def attrs(self) -> Json:
        """What a signature says of them."""
        unusual = self.group_size not in (0, FORMATS[self.format].group_size)
        found = {"weight_format": self.format != PLAIN and self.format}
        named = found | {"group_size": unusual and self.group_size, "activations": self.activations}
        return {name: value for name, value in named.items() if value}

    @property
    def described(self) -> Json:
        """As a checkpoint's quantization_config."""
        own: Json = {"group_size": self.group_size} if self.group_size else {}
        if self.activations == "dynamic":
            own["activation_scheme"] = "dynamic"
        elif self.activations:
            own["quant_algo"] = "W4A16_NVFP4"
        return FORMATS[self.format].described | own

    def num_bytes(self, elements: int) -> int:
        stored = FORMATS[self.format]
        group = self.group_size or stored.group_size
        return int(elements * (stored.bits + (stored.scale_bits / group if group > 0 else 0)) / 8)


def product_work(inputs: int, outputs: int, bias: bool, weights: Weights) -> Json:
    return {
        "flops_per_unit": 2 * inputs * outputs,
        "bytes_per_unit": 2 * (inputs + outputs),
        "bytes_fixed": weights.num_bytes(inputs * outputs) + 2 * outputs * bias,
    }


def product(inputs: int, outputs: int, dtype: str, bias: bool, weights: Weights) -> Json:
    """A trace's operation for a linear layer, without its calls, stage and axis."""
    work = product_work(inputs, outputs, bias, weights)
    dims = {"in_features": inputs, "out_features": outputs}
    if weights.format == PLAIN:
        signature = {"op": "linear", "dims": dims, "attrs": {"dtype": dtype, "bias": bias}}
        recipe = _plain_product(inputs, outputs, dtype, bias)
        return {"signature": signature, "work": work, "recipe": recipe, "varies_with": []}
    attrs = {"dtype": dtype} | weights.attrs | ({"bias": True} if bias else {})
    return {
        "signature": {"op": "quantized_linear", "dims": dims, "attrs": attrs},
        "work": work,
        "recipe": {"kind": "quantized_linear", "builds_kernels": True},
        "varies_with": ["load_format"],
    }


def _plain_product(inputs: int, outputs: int, dtype: str, bias: bool) -> Json:
    """The program that tracing a 16-bit layer gives."""
    shapes: list[tuple[list[Any], list[int]]] = [([outputs], [1])] * bias
    shapes += [(["tokens", inputs], [inputs, 1]), ([inputs, outputs], [1, inputs])]
    tensors = [
        {"shape": s, "stride": stride, "dtype": dtype, "weight": s[0] != "tokens", "table": False}
        for s, stride in shapes
    ]
    step: Json = {
        "op": "aten.addmm.default" if bias else "aten.mm.default",
        "args": [{"tensor": number} for number in range(len(tensors))],
        "kwargs": {},
        "gives": [len(tensors)],
    }
    program = {"inputs": tensors, "steps": [step], "outputs": step["gives"]}
    return {"kind": "program", "program": program, "compiled": False}


def weights_of_an_expert(dims: Mapping[str, Any], attrs: Mapping[str, Any]) -> int:
    matrices = 2 if attrs["activation"].endswith("no_mul") else 3  # Most activations have a gate.
    return int(matrices * dims["hidden_size"] * dims["intermediate_size"])


def experts_held(dims: Mapping[str, Any]) -> int:
    """By one GPU, whole or sliced."""
    return int(-(-dims["num_experts"] // dims.get("expert_parallel_size", 1)))


def experts_work(dims: Mapping[str, Any], attrs: Mapping[str, Any]) -> Json:
    """Of a mixture of experts. Its shared experts are those `other_weights` that are no router."""
    routed = dims["top_k"] * weights_of_an_expert(dims, attrs) * experts_held(dims)
    routed //= dims["num_experts"]
    matrices = [shape for shape in dims["other_weights"] if len(shape) == 2]
    shared = sum(rows * columns for rows, columns in matrices if rows != dims["num_experts"])
    shared_bytes = Weights(attrs.get("shared_format", PLAIN)).num_bytes(shared)
    return {
        "flops_per_unit": 2 * (routed + shared),
        "bytes_per_unit": 4 * dims["hidden_size"],
        "bytes_fixed": Weights.named_in(attrs).num_bytes(routed) + shared_bytes,
    } | ({"bytes_shared": shared_bytes} if shared else {})
