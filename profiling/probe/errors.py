"""The probe's one kind of expected failure."""

import traceback


class ProbeError(Exception):
    """Something cannot be traced or measured. The message names it and says why."""


def describe_error(error: BaseException) -> str:
    """One line for a user. An error that the probe did not raise is named by its class."""
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, ProbeError) else f"{type(error).__name__}: {text}"


def report_error(error: Exception) -> str:
    """That line, after printing the traceback of an error that the probe did not raise."""
    if not isinstance(error, ProbeError):
        traceback.print_exception(error)
    return describe_error(error)


def not_modelled(what: str, only_on: str = "") -> ProbeError:
    """`only_on` names the engine, if Dooly may model this on another."""
    where = only_on and f" on {only_on}"
    return ProbeError(f"It uses {what}, which Dooly does not model{where} yet.")
