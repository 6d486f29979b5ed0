from django.db import migrations, models

# By name, as SQLite compares JSON as text.
DEFAULTS = {"dtype": "auto", "enforce_eager": False, "tensor_parallel_size": 1}


def gather(apps, schema_editor):
    traces = apps.get_model("latency", "Trace").objects
    for row in traces.values("id", *DEFAULTS):
        settings = {name: row[name] for name, usual in DEFAULTS.items() if row[name] != usual}
        traces.filter(id=row["id"]).update(settings=settings)


class Migration(migrations.Migration):
    dependencies = [("latency", "0005_run_source")]

    operations = [
        migrations.RemoveConstraint("trace", "one_trace_per_settings"),
        migrations.AddField(
            "trace",
            "settings",
            models.JSONField(
                default=dict, help_text="Those that changed it and are not the default."
            ),
            preserve_default=False,
        ),
        migrations.RunPython(gather),
        *(migrations.RemoveField("trace", name) for name in DEFAULTS),
        migrations.AddConstraint(
            "trace",
            models.UniqueConstraint(
                fields=("model", "engine", "engine_version", "settings"),
                name="one_trace_per_settings",
            ),
        ),
    ]
