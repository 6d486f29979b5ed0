import json

from playwright.sync_api import expect

from tests.workloads.files import REQUESTS, VIDUR, bursty_text, text
from tests.workloads.test_waits import agent_session


def choose_file(page, content, name="trace.csv"):
    page.goto("/workloads/")
    file = {"name": name, "mimeType": "text/plain", "buffer": content.encode()}
    page.get_by_label("Trace").set_input_files(file)
    page.get_by_role("button", name="Upload").click()


def test_an_unknown_table_is_mapped_by_answering_and_its_markup_stays_text(page):
    header = ["when", "<img src=x onerror=alert(1)>", "answered"]
    choose_file(page, text(header, [*REQUESTS, (80, 0, 0)]), name="<b>week.csv")
    expect(page.get_by_role("cell", name="20879")).to_be_visible()
    for answer in (header[1], "answered", "when", "Milliseconds"):
        expect(page.get_by_role("button", name="Upload")).to_be_enabled()
        page.get_by_role("button", name=answer, exact=True).click()
    expect(page.get_by_role("heading", name="<b>week.csv")).to_be_visible()
    expect(page.locator(".notice.warning")).to_contain_text(f"zero tokens in {header[1]}: line 7")
    expect(page.get_by_role("cell", name="0.070")).to_be_visible()

    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="Workloads")).to_be_visible()
    expect(page.get_by_text("week.csv")).to_have_count(0)


def test_a_wrong_answer_stays_in_view_and_a_sparse_trace_has_a_rate(page):
    rows = [(0, 5, 7, "a"), (7200, 6, 8, "b")]
    choose_file(page, text(["arrival_s", "asked", "output_tokens", "user"], rows))
    page.get_by_role("button", name="user", exact=True).click()
    expect(page.get_by_role("alert")).to_be_visible()
    page.get_by_label("Input tokens column").fill("asked")
    page.get_by_text("Columns, units and window").click()
    share = page.get_by_label("Share of requests")
    share.fill("2")
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("alert")).to_contain_text("Share of requests or sessions to keep: ")
    expect(share).to_have_attribute("aria-invalid", "true")
    share.clear()
    page.get_by_role("button", name="Upload").click()
    expect(page.locator(".stat").last).to_contain_text("0.500an hour")


def test_a_refused_file_is_explained_on_the_form(page):
    choose_file(page, "Dear all,\nthe trace is attached.")
    expect(page.get_by_role("alert")).to_contain_text("Found no table of requests")


def test_a_stand_in_is_compared_with_its_trace_and_downloaded(page):
    choose_file(page, bursty_text())
    page.get_by_role("button", name="Compare its predictions").click()
    expect(page.get_by_role("row", name="TPOT p90")).to_contain_text("%")
    expect(page.locator("#stand-in .warning")).to_be_hidden()
    page.get_by_label("Speed-up").fill("2")
    expect(page.locator(".outdated table")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert json.loads(download.value.path().read_text())["format"] == "traffic-stand-in"


def test_a_comparison_says_how_many_requests_it_left_out(page):
    choose_file(page, text(VIDUR, [(at, 100 if at % 5 else 200_000, 9) for at in range(60)]))
    page.get_by_role("button", name="Compare its predictions").click()
    expect(page.locator("#stand-in .warning")).to_contain_text("12 of the original's requests")


def test_questions_about_a_usage_report_are_answered_on_the_form(page):
    header = ["timestamp", "n", "input_tokens", "output_tokens", "cache_read_tokens", "chat_id"]
    choose_file(page, text(header, [("2026-03-01 09:00", 20, 9000, 800, 3000, "a")]))
    for answer in ("n", "Their total", "Separate: add them", "60"):
        expect(page.get_by_role("button", name="Upload")).to_be_enabled()
        page.get_by_role("button", name=answer, exact=True).click()
    figures = ["20requests", "12,000input tokens", "1session", "3,000input tokens logged as cached"]
    expect(page.locator(".stat")).to_contain_text(figures)


def test_agents_sessions_are_uploaded_together_and_their_stand_in_is_steered(page):
    page.goto("/workloads/")
    file = {"mimeType": "application/json", "buffer": agent_session().encode()}
    page.get_by_label("Trace").set_input_files([file | {"name": f"{n}.json"} for n in range(10)])
    page.get_by_role("button", name="Upload").click()
    expect(page.get_by_role("row", name="Requests in a session")).to_contain_text("6.0")
    page.get_by_text("Steer it").click()
    page.get_by_label("More levels").fill("1")
    page.get_by_role("button", name="Compare its predictions").click()
    expect(page.get_by_role("row", name="Session p50")).to_contain_text("%")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert json.loads(download.value.path().read_text())["steering"] == {"depth": 1}
