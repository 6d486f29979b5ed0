"""Starting a job. It is here because it takes a simulation's `config` to the runner."""

from typing import Annotated

from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework.request import Request
from rest_framework.response import Response

from profiling.costs.configuration import DEFAULT_LIMITS
from profiling.runner import api, jobs
from simulation.config import Config
from simulation.deployment import profiled_configuration
from simulation.engines.args import Tokens
from simulation.inputs import Input, Line

Patterns = Annotated[list[Line], Field(max_length=100)]


class Limits(Input):
    """How far to sweep. Null is the usual limit, or the engine's own setting if that is higher."""

    tokens: Tokens | None = None
    requests: Annotated[int, Field(ge=1, le=2**16)] | None = None
    context: Tokens | None = None


class JobSpec(Input):
    config: Config
    limits: Limits = Limits()
    only: Patterns = Field([], description="Operations or signature ids; * is a wildcard.")
    skip: Patterns = []
    fresh: bool = Field(False, description="Measure again what is stored.")

    def sweep_limits(self) -> dict[str, int]:
        args = self.config.engine_args
        served = {
            "tokens": args.own("max_num_batched_tokens"),
            "requests": args.own("max_num_seqs"),
            "context": args.own("max_model_len"),
        }
        usual = {name: max(limit, served[name] or 0) for name, limit in DEFAULT_LIMITS.items()}
        return usual | self.limits.as_json()


class JobViewSet(api.JobViewSet):
    @extend_schema(request=JobSpec, responses={201: api.JobDetailSerializer})
    def create(self, request: Request) -> Response:
        """Profile what a configuration lacks, on the hosts that have its GPU."""
        spec = JobSpec.model_validate(request.data)
        job = jobs.create(
            profiled_configuration(spec.config),
            owner=request.user,
            limits=spec.sweep_limits(),
            only=spec.only,
            skip=spec.skip,
            fresh=spec.fresh,
        )
        location = {"Location": f"{request.path}{job.pk}/"}
        return Response(self.get_serializer(job).data, status=201, headers=location)
