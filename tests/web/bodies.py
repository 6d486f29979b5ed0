"""Requests for the made-up model."""

SIMULATIONS = "/api/v1/simulations/"
COMPARISONS = "/api/v1/comparisons/"


def config(*, args=None, **changes):
    return {"model": "acme/tiny", "gpu": "H100-SXM", "engine_args": args or {}, **changes}


def synthetic(**changes):
    """One batch, which is quick."""
    return sustained(**{"num_requests": 60, "sustained": False} | changes)


def sustained(**changes):
    return {"synthetic": {"input_tokens": 200, "output_tokens": 20, **changes}}


def simulation(**changes):
    return {"config": config(), "workload": synthetic(), **changes}


def comparison(*configs, **changes):
    return {"configs": list(configs or [config()]), "workload": synthetic(), **changes}
