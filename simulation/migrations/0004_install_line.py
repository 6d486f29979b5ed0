"""Stored errors told their readers to install `dooly`, which on PyPI is an unrelated project."""

import json

from django.db import migrations
from django.db.models import Value
from django.db.models.functions import Replace

WRONG, RIGHT = "'dooly[vllm]'", "vllm==0.26.0"


def correct(apps, _):
    models = apps.get_model("latency", "ServedModel").objects.filter(error__contains=WRONG)
    models.update(error=Replace("error", Value(WRONG), Value(RIGHT)))
    for name in ("Comparison", "Simulation"):
        rows = apps.get_model("simulation", name).objects
        for field in ("result", "error"):
            for key, value in list(
                rows.filter(**{f"{field}__icontains": WRONG}).values_list("id", field)
            ):
                corrected = json.loads(json.dumps(value).replace(WRONG, RIGHT))
                rows.filter(id=key).update(**{field: corrected})


class Migration(migrations.Migration):
    dependencies = [("latency", "0003_default_dtypes_by_engine"), ("simulation", "0003_details")]

    operations = [migrations.RunPython(correct, migrations.RunPython.noop)]
