"""Gives a model with FP8 weights values like a checkpoint's.

vLLM's dummy weights are so small that in FP8 nearly all are 0. A GPU multiplies zeros with less
power, and so at higher clocks.
"""

import torch

_SPREAD, _SCALE = 64, 2**-12  # weights of about 0.016, as trained ones are


def fill_fp8(model: torch.nn.Module) -> None:
    weights = {name: weight.data for name, weight in model.named_parameters()}
    if not any(weight.dtype == torch.float8_e4m3fn for weight in weights.values()):
        return
    for name, weight in weights.items():
        if weight.dtype == torch.float8_e4m3fn:
            weight.copy_(torch.randn_like(weight, dtype=torch.bfloat16) * _SPREAD)
        elif "weight_scale" in name and weight.is_floating_point():
            weight.fill_(_SCALE)
        elif "norm" in name:  # or the activations would round to 0 as well
            weight.fill_(1)
