"""The console in real Chromium."""

import asyncio
import json
import shutil

import pytest

from sagaflow_mcp import SagaFlowError

playwright = pytest.importorskip("playwright.async_api", reason="playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=60_000)
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not installed: see .ci/install/chromium.sh")


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser, link):
    """Signed in. Any script error, or a request that leaves the console, fails the test."""
    context, faults = await browser.new_context(), []
    context.set_default_timeout(60_000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda sent: sent.url.startswith(link.partition("?")[0]) or faults.append(sent.url))
    page = await context.new_page()
    await page.goto(link)
    yield page
    await context.close()
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_an_edited_proposal_runs_once_and_the_agent_is_told(shop, page):
    assert "token" not in page.url
    await expect(page.get_by_role("heading")).to_have_text("Nothing needs you")
    proposal = {"to": "all@example.com", "body": "Hello", "password": "hunter2-planted"}
    await shop.call("send_email", **proposal)
    await page.get_by_text("Edit…").click()  # it arrives with no reload
    assert "hunter2" not in await page.content()
    await expect(button(page, "Approve")).to_be_hidden()
    editor = page.get_by_label("Arguments")
    edited = {**json.loads(await editor.input_value()), "to": "one@example.com"}
    await editor.fill(json.dumps(edited))
    await button(page, "Approve with these edits").click()
    await expect(page.locator(".notice")).to_contain_text("send_email has run")
    await page.get_by_role("link", name="Details").click()
    await expect(page.locator("del")).to_have_text('to: "all@example.com"')
    await expect(page.locator("ins")).to_have_text('to: "one@example.com"')

    again = await shop.flow.call("send_email", proposal)
    assert again.replayed and "changed the arguments" in again.message and "one@example.com" in again.message
    assert shop.effects == [["email", "one@example.com", "Hello", "hunter2-planted"]]


async def test_a_file_undo_meets_a_conflict_and_is_forced(shop, page, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("title\noriginal\n")
    step_id = await shop.call("write_file", name="notes.txt", text="title\nagent's\n")
    notes.write_text("title\nperson's\n")
    await page.get_by_role("link", name="Timeline").click()
    await page.get_by_role("checkbox").check()
    await button(page, "Undo the selected…").click()
    await expect(page.locator(".reason")).to_contain_text("Conflict")
    await button(page, "Try anyway").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Not undone")
    assert notes.read_text() == "title\nperson's\n"

    await page.get_by_role("link", name="Go to the inbox").click()
    await expect(page.locator("ins")).to_contain_text("person's")
    await button(page, "Force the undo…").click()
    await expect(button(page, "Overwrite and undo")).to_be_visible()
    assert notes.read_text() == "title\nperson's\n"
    await button(page, "Overwrite and undo").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("Undone")
    assert (notes.read_text(), await shop.status(step_id)) == ("title\noriginal\n", "undone")
    await page.get_by_role("link", name="write_file").click()
    await expect(page.locator("section", has_text="What the undo overwrote")).to_contain_text("person's")


async def test_two_tabs_approve_at_once(shop, page):
    await shop.call("send_email", to="a@example.com", body="Hi")
    tabs = [page, await page.context.new_page()]
    for tab in tabs:
        await tab.goto(page.url)
    await asyncio.gather(*(button(tab, "Approve").click() for tab in tabs))
    said = [await tab.locator(".notice").inner_text() for tab in tabs]
    assert sum("has run" in text for text in said) == sum("cannot be approved" in text for text in said) == 1
    assert shop.effects == [["email", "a@example.com", "Hi"]]


async def test_rejecting_by_keyboard_at_phone_width(shop, page):
    arguments = {"to": "a@example.com", "body": "x" * 500}
    await shop.call("send_email", **arguments)
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.reload()
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await button(page, "Approve").focus()
    for key in ("Tab", "Tab", "Enter", "Tab"):
        await page.keyboard.press(key)
    await page.keyboard.type("wrong list\n")
    await expect(page.locator(".notice")).to_contain_text("send_email did not run")
    with pytest.raises(SagaFlowError, match="wrong list"):
        await shop.flow.call("send_email", arguments)
    assert shop.effects == []


async def test_text_stays_text_and_an_untouched_edit_changes_nothing(shop, page):
    body = "</textarea><img src=x><b>bold</b> {{ 7*7 }} &amp; \u202egnp\u200b \U000e0041 é\r\nnext"
    step_id = await shop.call("send_email", to='"><i>a</i>', body=body)
    home = page.url
    for path in ("timeline", f"runs/{step_id.partition('-')[0]}", f"steps/{step_id}", ""):
        await page.goto(home + path)
        text = await page.locator("main").inner_text()
        assert "<b>bold</b> {{ 7*7 }} &amp; ⟨U+202E⟩gnp⟨U+200B⟩ ⟨U+E0041⟩ é" in text
        assert await page.locator("main :is(img, b, i)").count() == 0
        assert "\u202e" not in await page.content()
    await page.get_by_text("Edit…").click()
    await button(page, "Approve with these edits").click()
    await expect(page.locator(".notice")).to_contain_text("has run")
    assert shop.effects == [["email", '"><i>a</i>', body]]
    assert "arguments_before_edit" not in await shop.flow.inspect(step_id)


async def test_the_timeline_is_live_but_proposals_never_move_under_the_pointer(shop, page):
    await shop.call("send_email", to="first@example.com", body="")
    await page.reload()
    await shop.call("send_email", to="second@example.com", body="")
    await expect(page.get_by_role("link", name="Show the latest")).to_be_visible()
    await expect(page.locator("article")).to_have_count(1)
    await page.get_by_role("link", name="Timeline").click()
    await expect(page.locator(".rows li")).to_have_count(2)
    await shop.call("charge", invoice=4021, cents=5)
    await expect(page.locator(".rows li")).to_have_count(3)
    await page.keyboard.press("/")
    await page.keyboard.type("what happened to invoice 4021?\n")
    await expect(page.locator(".rows li")).to_have_count(1)
