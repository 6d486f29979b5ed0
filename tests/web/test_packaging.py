"""What the manual and the errors say to install and to set is what works."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
# The image sets the first, and has no engine for the others to name.
NOT_IN_A_CONTAINER = {"DOOLY_HOME", "DOOLY_SGLANG_PYTHON", "DOOLY_VLLM_PYTHON"}


def install_lines():
    paths = [ROOT / "README.md", ROOT / "Dockerfile", *ROOT.glob("docs/**/*.md")]
    for package in ("dooly_web", "profiling", "simulation"):
        for suffix in ("py", "html", "js"):
            paths += (ROOT / package).rglob(f"*.{suffix}")
    return [line for path in paths for line in re.findall(r"pip install [^`\n]*", path.read_text())]


def test_no_install_line_names_dooly_which_is_on_no_registry():
    lines = install_lines()
    assert lines and not [line for line in lines if "dooly" in line.lower()]


def test_every_install_line_names_the_vllm_that_is_supported():
    named = set(re.findall(r"\bvllm==[\d.]*\d", " ".join(install_lines())))
    assert named == {(ROOT / "requirements-vllm.txt").read_text().strip()}


def test_compose_passes_on_every_documented_variable_and_sets_none_to_empty():
    manual = (ROOT / "docs/guides/shared-server.md").read_text()
    table = manual.partition("| Variable |")[2].partition("\n\n")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    documented = set(re.findall(r"`(\w+)`", first_cells))
    code = "".join((ROOT / "dooly_web" / name).read_text() for name in ("settings.py", "home.py"))
    assert {"HF_TOKEN", "HF_ENDPOINT", *re.findall(r'\("([A-Z_]+)"[,)]', code)} - documented == {
        "HTTP_X_FORWARDED_PROTO"
    }
    passed = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["server"][
        "environment"
    ]
    assert set(passed) == documented - NOT_IN_A_CONTAINER
    with_a_value = {name for name, value in passed.items() if value is not None}
    assert with_a_value == {"DATABASE_URL", "CELERY_BROKER_URL"}
