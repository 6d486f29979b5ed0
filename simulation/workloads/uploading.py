"""From a posted form to a stored workload, for the API and the page alike."""

from typing import IO, Any, cast

from django.http import QueryDict
from django.utils.datastructures import MultiValueDict

from simulation.traffic.readers.options import ReadOptions
from simulation.traffic.readers.outcome import BadFile
from simulation.traffic.readers.reading import read
from simulation.workloads.models import Upload

SEND_ONE_FILE = "Send one trace as the multipart field `file`, as curl -F file=@trace.csv does."


def store_posted(fields: QueryDict, files: MultiValueDict, owner: Any) -> Upload:
    if len(posted := files.getlist("file")) != 1:
        raise BadFile(SEND_ONE_FILE)
    given = {
        name: value for name, value in fields.items() if value and name != "csrfmiddlewaretoken"
    }
    options = ReadOptions.model_validate(given)
    reading = read(cast(IO[bytes], posted[0].file), options, uploaded=True)
    return Upload.store(reading, options.name or posted[0].name or "", owner)
