"""`dooly compare SPEC.json`"""

from collections.abc import Iterable, Iterator

from django.core.management import CommandError

from simulation.comparing import table
from simulation.comparing.columns import columns_of
from simulation.management.query import Answer, QueryCommand
from simulation.models import Comparison
from simulation.specs import ComparisonSpec


class Command(QueryCommand):
    help = "Predict several configurations under one workload."
    route, work, spec = "comparisons", Comparison, ComparisonSpec

    def report(self, answer: Answer, spec: ComparisonSpec) -> Iterator[str]:
        columns = columns_of(Comparison(spec=spec.as_json(), result=answer))
        yield f"{answer['workload']}.\n"
        for column in columns:
            yield f"{column.name} ({column.result.get('source', 'cannot run')})"
        yield "\n" + _line("", (column.letter for column in columns))
        groups = table.steady_rows(columns, spec.slo) + table.latency_rows(columns, spec.slo, None)
        for row in (row for rows in groups for row in rows if not row.is_extra):
            yield _line(f"{row.title} {row.statistic}, ms", (cell.text for cell in row.cells))
        for row in table.total_rows(columns):
            yield _line(row.title, (cell.text for cell in row.cells))
        yield ""
        yield from table.findings(columns, spec.slo)
        for column in columns:
            result = column.result
            yield f"{column.letter}: {result.get('bottleneck') or result['error']['detail']}"
            yield from (f"Warning: {column.letter}: {each}" for each in result.get("warnings", ()))
        yield from (f"Warning: {warning}" for warning in answer["warnings"])

    def missed(self, answer: Answer, spec: ComparisonSpec) -> str | None:
        results = answer["results"]
        if all("error" in result for result in results):
            raise CommandError(f"No configuration can run. {results[0]['error']['detail']}")
        is_missed = str(spec.slo) and not all(result.get("meets_slo") for result in results)
        return "Not every configuration meets" if is_missed else None


def _line(title: str, cells: Iterable[str]) -> str:
    return f"{title:<32}" + "".join(f"{cell:>11}" for cell in cells)
