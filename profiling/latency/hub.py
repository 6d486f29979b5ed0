"""Fetches a model's small files from the Hugging Face Hub, with the user's own token."""

from profiling.costs.errors import BadData

TIMEOUT_S = 15


def fetch(name: str, file: str) -> bytes | None:
    """None if the model has no such file. Any other failure is an error, never an absence."""
    from huggingface_hub import errors, get_session, hf_hub_url  # Slow to import.
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    upload = "Give its config.json instead."
    try:
        url = hf_hub_url(name, file)
        response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_S)
        hf_raise_for_status(response)
    except errors.HFValidationError:
        raise BadData(f"{name} is not a valid name on the Hub. {upload}") from None
    except errors.GatedRepoError:
        raise BadData(
            f"{name} is gated. Accept its licence on the Hub and, on the server, run "
            "`hf auth login` or set HF_TOKEN; or give its config.json instead."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BadData(
            f"The Hub has no model {name}. Check the spelling; a private model needs "
            "`hf auth login` or HF_TOKEN on the server."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 404:  # A mirror may not send the Hub's code for a missing file.
            return None
        raise BadData(f"The Hub answered {status} for the {file} of {name}. {upload}") from None
    except Exception as error:  # The kinds depend on the HTTP library that the Hub's client uses.
        raise BadData(f"The Hub cannot be reached ({type(error).__name__}). {upload}") from None
    return bytes(response.content)
