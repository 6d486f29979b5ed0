"""Gets a model's config.json from a file or the Hugging Face Hub, and adds the model.

Only that one JSON file is ever fetched, and nothing that it names is run.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from django.db import transaction

from profiling.latency.errors import BadData
from profiling.latency.models import ServedModel

MAX_CONFIG_BYTES = 2**20
MAX_LAYERS = 1000
HUB_TIMEOUT_S = 15

_NAME = re.compile(r"\w[\w.\-]*(/\w[\w.\-]*)?", re.ASCII)
_COSMETIC = {
    "_name_or_path", "auto_map", "bos_token_id", "eos_token_id", "initializer_range",
    "pad_token_id", "transformers_version", "use_cache",
}  # fmt: skip


def check_name(name: str) -> None:
    if len(name) > 200 or not _NAME.fullmatch(name):
        raise BadData(
            "A model's name is NAME or ORG/NAME, of at most 200 letters, digits, '-', '_' and '.'."
        )


def parse_config(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise BadData(f"A config.json may hold at most {MAX_CONFIG_BYTES:,} bytes.")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadData(f"The config is not valid JSON: {error}") from None
    return check_config(config)


def check_config(config: Any) -> dict[str, Any]:
    """Refuse what is plainly no model. The engine reads the rest, with its own defaults."""
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadData('A config.json is a JSON object with a "model_type".')
    try:
        text = json.dumps(config)
    except RecursionError:
        raise BadData("The config is nested too deeply.") from None
    if len(text) > MAX_CONFIG_BYTES:
        raise BadData(f"A config.json may hold at most {MAX_CONFIG_BYTES:,} bytes.")
    if r"\u0000" in text:
        raise BadData("The config holds a NUL character.")
    # Real configs hold Infinity, which no database takes as JSON. The largest float acts alike.
    config = json.loads(text, parse_constant=_finite)
    part = config.get("text_config") or config
    if not isinstance(part, dict):
        raise BadData('"text_config" must be an object.')
    for key in ("num_hidden_layers", "n_layer"):
        layers = part.get(key, 1)
        if type(layers) is not int or not 1 <= layers <= MAX_LAYERS:
            raise BadData(f'"{key}" must be a whole number from 1 to {MAX_LAYERS}.')
    return config


def _finite(constant: str) -> float:
    if constant == "NaN":
        raise BadData("The config holds NaN.")
    return -3.4e38 if constant.startswith("-") else 3.4e38


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse_config(file.read(MAX_CONFIG_BYTES + 1))
    except OSError as error:
        raise BadData(f"{path}: {error.strerror}") from None
    except BadData as error:
        raise BadData(f"{path}: {error}") from None


def _fetch_config(name: str) -> dict[str, Any]:
    """The Hub's config for `name`. HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE apply."""
    from huggingface_hub import errors, get_session, hf_hub_url  # Slow to import.
    from huggingface_hub.utils import hf_raise_for_status

    upload = "Give its config.json instead."
    token = os.environ.get("HF_TOKEN", "").strip()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = get_session().get(
            hf_hub_url(name, "config.json"), headers=headers, timeout=HUB_TIMEOUT_S
        )
        hf_raise_for_status(response)
    except errors.HFValidationError:
        raise BadData(f"{name} is not a valid name on the Hub. {upload}") from None
    except errors.GatedRepoError:
        raise BadData(
            f"{name} is gated. Accept its licence on the Hub and set HF_TOKEN on the server, "
            "or give its config.json instead."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BadData(
            f"The Hub has no model {name}. Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except errors.EntryNotFoundError:
        raise BadData(f"{name} is on the Hub, but has no config.json.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise BadData(f"The Hub answered {status} for {name}. {upload}") from None
    except Exception as error:  # The kinds depend on the HTTP library that the Hub's client uses.
        raise BadData(f"The Hub cannot be reached ({type(error).__name__}). {upload}") from None
    return parse_config(response.content)


def add_model(name: str, config: dict[str, Any] | None = None) -> ServedModel:
    """Store a model, with the Hub's config if none is given. It may then need a trace.

    Adding it again does no harm, and has the engine try again whatever it refused.
    """
    check_name(name)
    if config is None:
        stored = ServedModel.objects.filter(name=name).first()
        config = stored.config if stored else _fetch_config(name)
    with transaction.atomic():
        model, _ = ServedModel.objects.get_or_create(name=name, defaults={"config": config})
        if _shape(model.config) != _shape(config):
            if model.status == ServedModel.Status.TRACED:
                raise BadData(f"{name} is stored with another config. Choose another name.")
            model.config, model.shipped = config, False
        model.refusals = {}
        if model.status != ServedModel.Status.TRACED:
            model.status, model.error = ServedModel.Status.PENDING, ""
            _copy_traces_of_twin(model)
        model.save()
    return model


def _shape(config: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that change no operation."""
    shape = {key: value for key, value in config.items() if key not in _COSMETIC}
    shape["dtype"] = shape.get("dtype") or shape.get("torch_dtype")
    shape.pop("torch_dtype", None)
    return shape


def _copy_traces_of_twin(model: ServedModel) -> None:
    """A fine-tune runs what its base model does, so it needs no trace of its own."""
    traced = ServedModel.objects.filter(status=ServedModel.Status.TRACED)
    twin = next((other for other in traced if _shape(other.config) == _shape(model.config)), None)
    if twin is None:
        return
    model.status, model.default_dtype = twin.status, twin.default_dtype
    model.other_default_dtypes = twin.other_default_dtypes
    for trace in twin.traces.all():
        signatures = list(trace.signatures.all())
        trace.pk, trace._state.adding, trace.model, trace.shipped = None, True, model, False
        trace.save()
        trace.signatures.set(signatures)
