"""Adds a model from its checkpoint's files."""

import re
from contextlib import suppress
from typing import Any

from django.db import transaction

from profiling.costs import quantization
from profiling.costs.errors import BadData
from profiling.latency import checkpoints
from profiling.latency.checkpoints import Files, Json
from profiling.latency.models import ServedModel

_NAME = re.compile(r"\w[\w.\-]*(/\w[\w.\-]*)?", re.ASCII)
_COSMETIC = {
    "_name_or_path", "auto_map", "bos_token_id", "eos_token_id", "initializer_range",
    "pad_token_id", "task_specific_params", "transformers_version", "use_cache",
}  # fmt: skip


def check_name(name: str) -> None:
    if len(name) > 200 or not _NAME.fullmatch(name):
        raise BadData(
            "A model's name is NAME or ORG/NAME, of at most 200 letters, digits, '-', '_' and '.'."
        )


def add_model(
    name: str, config: Json | None = None, *, weight_format: str = "", **others: Json
) -> ServedModel:
    """Store a model, with the Hub's files if no config is given. It may then need a trace.

    `others` are the files beside the config. Adding a model again does no harm, takes what was
    lacking, and has the engine try again whatever it refused. Raises Question if only its name
    says that it is quantized.
    """
    check_name(name)
    stored = ServedModel.objects.filter(name=name).first()
    if config is not None:
        files = others | {"config": config}
    elif stored is None:
        files = checkpoints.fetch(name, others)
    else:
        asks_hub = not (others or weight_format or stored.shipped)
        files = (_lacking(stored) if asks_hub else others) | {"config": stored.config}
    config = quantization.merged(files["config"], files.get("hf_quant_config"))
    config = quantization.answered(config, weight_format)
    if stored and not weight_format:  # An earlier answer stands until the files give one.
        with suppress(BadData):
            config = quantization.answered(config, stored.weight_format)
            weight_format = stored.weight_format
    if question := quantization.question(name, config, weight_format):
        raise question
    with transaction.atomic():
        model, _ = ServedModel.objects.get_or_create(name=name, defaults={"config": config})
        _set_checkpoint(model, files["config"], config, weight_format)
        if "generation_config" in files:
            if model.shipped and files["generation_config"] != model.generation_config:
                raise BadData(
                    f"{name} comes with Dooly, with a generation config of its own. Choose "
                    "another name, or set `sampling` in a simulation's config."
                )
            model.generation_config = files["generation_config"]
        model.refusals = {}
        if model.status != ServedModel.Status.TRACED:
            model.error = model.weights_refusal
            model.status = ServedModel.Status.FAILED if model.error else ServedModel.Status.PENDING
            if not model.error:
                _copy_traces_of_twin(model)
        model.save()
    return model


def _lacking(model: ServedModel) -> Files:
    """The Hub's other files for a stored model, if the Hub has that same model."""
    with suppress(BadData):  # It may be the user's own, or the Hub out of reach.
        own = {"generation_config": model.generation_config} if model.generation_config else {}
        files = checkpoints.fetch(model.name, own)
        if shape_of(files["config"]) == shape_of(model.config):
            return files
    return {}


def _set_checkpoint(model: ServedModel, alone: Json, config: Json, weight_format: str) -> None:
    """A traced model keeps its config, unless that, read `alone`, hid its quantization."""
    was, model.weight_format = shape_of(model.config), weight_format
    if was == shape_of(config) and not model.weights_refusal:
        return
    if model.status == ServedModel.Status.TRACED:
        if model.shipped or was not in (shape_of(config), shape_of(alone)):
            raise BadData(f"{model} is stored with another config. Choose another name.")
        model.traces.all().delete()
        model.status = ServedModel.Status.PENDING
    if was != shape_of(config):
        model.config, model.shipped = config, False


def shape_of(config: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that change no operation."""
    shape = {
        key: value for key, value in quantization.as_loaded(config).items() if key not in _COSMETIC
    }
    shape["dtype"] = shape.get("dtype") or shape.get("torch_dtype")
    shape.pop("torch_dtype", None)
    return shape


def _copy_traces_of_twin(model: ServedModel) -> None:
    """A fine-tune runs what its base model does, so it needs no trace of its own."""
    traced = ServedModel.objects.filter(status=ServedModel.Status.TRACED)
    shape = shape_of(model.config)
    twin = next((other for other in traced if shape_of(other.config) == shape), None)
    if twin is None:
        return
    model.status, model.default_dtype = twin.status, twin.default_dtype
    model.other_default_dtypes = twin.other_default_dtypes
    for trace in twin.traces.all():
        signatures = list(trace.signatures.all())
        trace.pk, trace._state.adding, trace.model, trace.shipped = None, True, model, False
        trace.save()
        trace.signatures.set(signatures)
