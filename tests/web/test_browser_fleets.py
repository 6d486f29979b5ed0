"""Curves and scaling on the first page, and the page of plans."""

import re

from playwright.sync_api import expect

from tests.web.test_browser import card, numbers, open_one, settled


def test_a_curve_and_a_schedule_are_typed_as_lines_and_shown_by_window(page):
    open_one(page)
    page.locator("#pace").select_option("rate_curve")
    curve = page.get_by_label("Rate at each time")
    curve.fill("0 2, 60 9")
    expect(page.locator("#problem")).to_contain_text("one time and one number on each line")
    curve.fill("0,2\n1m 9\n0:02\t2")
    own = card(page, 0)
    own.get_by_text("Replicas over time").click()
    own.locator("[data-scaled]").select_option("replica_schedule")
    own.get_by_label("Ready from each time").fill("0 1\n30 s 2")
    page.get_by_label("In every window of, s").fill("30")
    expect(page.locator("#api-call")).to_contain_text('"window_s": 30')
    settled(page)
    expect(page.locator(".lede")).to_contain_text("over 120 s, up to 9 a second")
    expect(page.locator("#windows")).to_contain_text("2 at the most")
    assert numbers(page, "TTFT p50")[0] > 0

    own.locator("[data-scaled]").select_option("autoscaling")
    expect(page.locator("#windows")).to_contain_text("1 at the most")
    own.locator("[data-scaled]").select_option("replica_schedule")
    expect(own.get_by_label("Ready from each time")).to_have_value("0 1\n30 2")


def test_a_plan_is_made_and_reopens_with_its_form(page):
    page.goto("/plan/")
    page.get_by_role("button", name="Add a service").click()
    for number, points in enumerate(("0 1\n1m 40", "0 2\n1m 2")):
        page.get_by_label("Rate at each time").nth(number).fill(points)
    page.get_by_label("LoRA adapters").last.fill("2")
    page.locator("[data-key$=preset]").last.select_option("code")
    page.get_by_label("Window, s").fill("20")
    page.get_by_label("Start-up, s").fill("5")
    page.locator('[data-count="H200-SXM"]').fill("")
    page.get_by_role("button", name="Plan", exact=True).click()
    expect(page.locator(".planned h2")).to_contain_text(["chat", "service 2"], timeout=180_000)
    expect(page.locator("#totals")).to_contain_text(re.compile(r"\d of 8\s*H100-SXM"))
    expect(page.locator(".planned").last).to_contain_text("--max-loras=2")
    page.reload()
    expect(page.get_by_label("Rate at each time").first).to_have_value("0 1\n1m 40")
    expect(page.locator(".planned .js-plotly-plot").first).to_be_visible()


def test_a_plan_takes_a_request_trace_and_busy_neighbours(page):
    def upload(name, text):
        file = {"name": name, "mimeType": "text/csv", "buffer": text.encode()}
        return page.request.post("/api/v1/workloads/", multipart={"file": file}).json()["id"]

    rows = "".join(f"{second},400,40\n" for second in range(121))
    key = upload("<b>monday.csv", "arrival_s,input_tokens,output_tokens\n" + rows)
    upload("no times.csv", "input_tokens,output_tokens\n5,5\n")
    page.goto("/plan/")
    curve, trace = page.get_by_label("Rate at each time"), page.get_by_label("Request trace")
    expect(trace).not_to_contain_text("no times.csv")
    curve.fill("0 3\n1m 7")
    trace.select_option(label="<b>monday.csv")
    expect(curve).to_be_hidden()
    page.get_by_label("Speed-up factor").fill("2")
    trace.select_option("")
    expect(curve).to_have_value("0 3\n1m 7")
    trace.select_option(str(key))
    expect(page.get_by_label("Speed-up factor")).to_have_value("2")

    page.get_by_text("Busy neighbours").click()
    page.get_by_label("CPU load").fill("3.2")  # More than was measured.
    page.get_by_label("Window, s").fill("30")
    page.get_by_role("button", name="Plan", exact=True).click()
    expect(page.locator(".planned")).to_contain_text("neighbours' effect", timeout=180_000)
    expect(page.locator("#results")).to_contain_text("60 s")
    page.reload()
    expect(trace).to_have_value(str(key))
    expect(page.get_by_label("CPU load")).to_have_value("3.2")
    expect(curve).to_be_hidden()
