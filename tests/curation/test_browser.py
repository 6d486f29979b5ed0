"""A curator's and an operator's work in Chromium, on a server with the shipped data."""

import re

import pytest
from playwright.sync_api import expect

from tests.serving import Server

LLAMA = {"model": "meta-llama/Meta-Llama-3.1-8B", "gpu": "H100-SXM"}
UP_PROJECTION = {"in_features": 4096, "out_features": 28672}


@pytest.fixture(scope="module")
def server(prepared_home):
    """Its own, for these tests change the latency database."""
    with Server(prepared_home()) as running:
        yield running


@pytest.fixture
def admin(page, server):
    page.goto("/login/")
    page.fill("[name=username]", "admin")
    page.fill("[name=password]", re.search(r"shown only now: (\S+)", server.output)[1])
    page.press("[name=password]", "Enter")
    expect(page.get_by_role("button", name="Log out admin")).to_be_visible()
    return page


def most_telling_size(server):
    """A signature, and the prompt length at which its curve would move most without that point."""
    listed = server.call(f"/api/v1/signatures/?op=linear&model={LLAMA['model']}")[1]["results"]
    key = next(each["id"] for each in listed if each["dims"] == UP_PROJECTION)
    sweeps = server.call(f"/api/v1/signatures/{key}/")[1]["sweeps"]
    points = [p for sweep in sweeps if sweep["run"]["gpu"] == LLAMA["gpu"] for p in sweep["points"]]
    curve = sorted({point["at"]["tokens"]: point["median_ms"] for point in points}.items())
    bends = {
        x: abs(y0 + (y1 - y0) * (x - x0) / (x1 - x0) - y) / y
        for (x0, y0), (x, y), (x1, y1) in zip(curve, curve[1:], curve[2:], strict=False)
        if 2048 <= x <= 8192  # Here the GPU sets the pace, and one step takes the whole prompt.
    }
    return key, max(bends, key=bends.get)


def test_a_point_is_excluded_and_restored_and_the_prediction_follows(admin, server):
    key, tokens = most_telling_size(server)
    request = {"arrival_s": 0.0, "input_tokens": tokens, "output_tokens": 2}

    def predicted():
        body = {"configs": [LLAMA], "workload": {"requests": [request]}}
        admin.goto(server.call("/api/v1/comparisons/", body)[1]["url"])
        return admin.locator("[data-row^=TTFT] .value").first.inner_text()

    def press(button, why):
        admin.goto(f"/admin/latency/signature/{key}/change/")
        expect(admin.locator(".chart .scatterlayer .trace").first).to_be_attached()
        form = admin.locator(f"h2:has-text('{LLAMA['gpu']}') ~ form").first
        for box in form.get_by_label(f"{tokens} tokens", exact=True).all():
            box.check()
        form.get_by_label("Why").fill(why)
        form.get_by_role("button", name=button).click()
        expect(admin.locator(".messagelist .success")).to_contain_text(f"at {tokens} tokens")

    before, saved = predicted(), admin.url
    press("Exclude", "It looks wrong")
    assert predicted() != before
    admin.goto(saved)
    expect(admin.locator("[data-row^=TTFT] .value").first).to_have_text(before)
    expect(admin.get_by_text("The latency data has changed")).to_be_visible()
    press("Restore", "It was right")
    expect(admin.locator("#history tbody tr")).to_contain_text(["Restored", "Excluded"])
    assert predicted() == before
    admin.goto("/admin/curation/change/")
    expect(admin.locator(".field-why")).to_have_text(["It was right", "It looks wrong"])
    expect(admin.locator(".field-who")).to_have_text(["admin", "admin"])


def test_profile_this_starts_a_job_whose_page_follows_it(admin, server):
    [model] = server.call(f"/api/v1/models/?name={LLAMA['model']}")[1]["results"]
    admin.goto(f"/models/{model['id']}/?gpu=L40S")
    admin.get_by_role("button", name="Profile this").click()
    expect(admin.get_by_text("Waiting for: A host with L40S")).to_be_visible()
    watcher = admin.context.new_page()
    watcher.goto("/jobs/")
    admin.get_by_role("button", name="Cancel").click()
    expect(watcher.locator("#jobs .badge")).to_have_text("cancelled")
    admin.get_by_role("button", name="Retry").click()
    expect(admin.locator("h1 .badge")).to_have_text("queued")
