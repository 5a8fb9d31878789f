"""What the console's pages show and its forms do."""

import asyncio
import os
import re

import pytest

from sagaflow_mcp import Limits, SagaFlowError
from tests.console.shop import Shop
from tests.console.support import field, hidden_fields, http_client, local_console


async def proposal(shop, web):
    step_id = await shop.call("send_email", to="a@example.com", body="Hi")
    page = await web.get(f"steps/{step_id}")
    return step_id, {"csrf": field(page, "csrf"), "digest": field(page, "digest")}


async def post(web, path, **form):
    return await web.post(path, data={"csrf": field(await web.get("timeline"), "csrf"), **form})


async def test_nothing_is_shown_or_done_without_the_token(shop, web, link):
    step_id, form = await proposal(shop, web)
    async with http_client(base_url=web.base_url) as stranger:
        for path in ("", "timeline", f"steps/{step_id}", "?token=wrong", "?token=é", "?token="):
            page = await stranger.get(path)
            assert page.status_code == 401 and "example.com" not in page.text
        assert (await stranger.post(f"steps/{step_id}/approve", data=form)).status_code == 401
        cookie = (await stranger.get(link)).headers["set-cookie"]
    assert "HttpOnly" in cookie and f"Path={web.base_url.path.rstrip('/')};" in cookie
    assert await shop.status(step_id) == "proposed"
    assert link.partition("=")[2] not in (await web.get("")).text


@pytest.mark.parametrize(
    ("headers", "change", "status"),
    [
        ({"Host": "other.example"}, {}, 421),
        ({"Host": "127.0.0.1.other.example:80"}, {}, 421),
        ({"Origin": "https://other.example"}, {}, 403),
        ({"Origin": "http://127.0.0.1:1"}, {}, 403),
        ({"Origin": "null"}, {}, 403),
        ({}, {"csrf": ""}, 403),
        ({}, {"csrf": "é" * 64}, 403),
        ({}, {"digest": ""}, 400),
        ({}, {"digest": "0" * 32}, 409),
    ],
)
async def test_a_form_from_elsewhere_or_for_something_else_approves_nothing(shop, web, headers, change, status):
    step_id, form = await proposal(shop, web)
    refused = await web.post(f"steps/{step_id}/approve", data=form | change, headers=headers)
    assert (refused.status_code, await shop.status(step_id)) == (status, "proposed")
    assert "frame-ancestors 'none'" in refused.headers["content-security-policy"]
    await web.post(f"steps/{step_id}/approve", data=form)
    assert len(shop.effects) == 1


async def test_a_bad_edit_is_refused_and_not_lost(shop, web):
    step_id, form = await proposal(shop, web)
    for text in ("{typo-here", "[1]", "", '{"to": NaN}', '{"to": 1e999}', '{"to": 1, "to": 2}', "[" * 100_000):
        page = await web.post(f"steps/{step_id}/approve", data={**form, "arguments": text})
        assert page.status_code == 400 and "must be" in page.text
        assert f">{text.replace(chr(34), '&#34;')}</textarea>" in page.text
    page = await web.post(f"steps/{step_id}/approve", data={**form, "arguments": '{"to": 5}'})
    assert "could not start" in page.text
    assert (await shop.status(step_id), shop.effects) == ("proposed", [])


async def test_the_approver_sees_the_goal_and_what_led_there_and_is_warned_before_rejecting(shop, web):
    run_id = (await shop.flow.call("saga_begin", {"goal": "Settle <the> dispute"})).value["run_id"]
    await shop.call("charge", invoice=4021, cents=5, saga_run_id=run_id)
    step_id = await shop.call("send_email", to="a@example.com", body="Hi", saga_run_id=run_id)
    page = (await web.get("")).text
    assert "Settle &lt;the&gt; dispute" in page and "4021" in page and "also undoes the rest" in page
    await post(web, f"steps/{step_id}/reject", reason="no")
    assert shop.effects == [["charge", 4021, 5], ["refund", 4021]]
    trail = (await web.get(f"runs/{run_id}")).text
    assert re.findall(r'class="badge \w+">([^<]+)', trail) == ["Undone", "Undone", "Rejected"]


async def test_a_proposal_too_long_for_the_inbox_is_approved_only_where_it_is_shown_whole(shop, web):
    step_id = await shop.call("send_email", to="a@example.com", body="word " * 50_000 + "the-last-word")
    assert "/approve" not in (await web.get("")).text
    page = (await web.get(f"steps/{step_id}")).text
    assert "/approve" in page and "the-last-word&#34;</pre>" in page


async def test_an_unknown_outcome_is_resolved_with_its_result_and_can_then_be_undone(shop, web):
    with pytest.raises(SagaFlowError) as raised:
        await shop.call("charge", invoice=7, cents=13)
    step_id = raised.value.step.id
    inbox = await web.get("")
    assert "the bank hung up" in inbox.text
    assert (await post(web, f"steps/{step_id}/resolve", **hidden_fields(inbox))).status_code == 400
    assert (await post(web, f"steps/{step_id}/resolve", applied="yes")).status_code == 400
    await post(web, f"steps/{step_id}/resolve", **hidden_fields(inbox), applied="yes", result='{"invoice": 7}')
    assert "Nothing needs you" in (await web.get("")).text
    await post(web, "undo", id=step_id, confirmed="yes")
    assert shop.effects == [["charge", 7, 13], ["refund", 7]]


async def test_undoing_everything_since_covers_only_what_the_preview_showed(shop, web):
    for invoice in (1, 2):
        await shop.call("charge", invoice=invoice, cents=5)
    pending = await shop.call("send_email", to="a@example.com", body="You were charged")
    preview = await post(web, "undo", since="30m")
    assert "2 steps would be undone" in preview.text and len(shop.effects) == 2
    await shop.call("charge", invoice=3, cents=5)
    await post(web, "undo", id=re.findall(r'name="id" value="([^"]+)"', preview.text), confirmed="yes")
    assert shop.effects[3:] == [["refund", 2], ["refund", 1]] and await shop.status(pending) == "withdrawn"
    assert "Nothing to undo" in (await post(web, "undo")).text


async def test_a_forgotten_saga_is_in_the_inbox_until_it_is_dismissed(tmp_path, journal, clock):
    shop = Shop(tmp_path, journal, clock=clock)
    async with shop.flow, local_console(journal, clock=clock) as link:
        async with http_client(base_url=link.partition("?")[0], follow_redirects=True) as web:
            run_id = (await shop.flow.call("saga_begin", {"goal": "Tidy up"})).value["run_id"]
            await shop.call("charge", invoice=1, cents=5, saga_run_id=run_id)
            clock.advance(3700)
            async with asyncio.timeout(60):
                while "never committed" not in (await web.get(link)).text:
                    await asyncio.sleep(0.1)
            assert "Nothing needs you" in (await post(web, f"runs/{run_id}/dismiss")).text
        assert shop.effects == [["charge", 1, 5]]


async def test_with_no_server_to_do_it_the_page_does_not_say_done(tmp_path, journal, web):
    shop = Shop(tmp_path, journal)
    async with shop.flow:
        step_id, form = await proposal(shop, web)
        charged = await shop.call("charge", invoice=1, cents=5)
    page = await web.post(f"steps/{step_id}/approve", data=form)
    assert page.status_code == 202 and "not carried out" in page.text and "has not run yet" in page.text
    assert "Not finished" in (await post(web, "undo", id=charged, confirmed="yes")).text
    assert shop.effects == [["charge", 1, 5]]


async def test_long_lists_are_paged_without_gaps(shop, web):
    made = {await shop.call("send_email", to=f"{n}@example.com", body="") for n in range(55)}
    for path, more in (("", "More"), ("timeline", "Older")):
        seen, url = [], path
        while url is not None:
            page = (await web.get(url)).text
            seen += re.findall(r'class="tool" href="[^"]*/steps/([^"]+)"', page)
            url = (found := re.search(rf'href="([^"]+)">{more}<', page)) and web.base_url.join(found[1])
        assert sorted(seen) == sorted(made)


async def test_bad_addresses_and_filters_get_clear_errors(web):
    for path, status, said in [
        ("steps/nope", 404, "no step or run"),
        ("runs/%00%3Cb%3E", 404, "no step or run"),
        ("timeline?since=soon", 400, "is not a time"),
        ("timeline?status=great", 400, "must be one of"),
        ("timeline?cursor=x", 400, "ursor must be"),
        ("timeline?server=%00", 400, "printable"),
        ("timeline?query=%22%3E%3Cb%3E+NEAR(*", 200, "No step matches"),
        ("?from=-1", 200, "Nothing needs you"),
    ]:
        page = await web.get(path)
        assert (page.status_code, said in page.text, "<b>" in page.text) == (status, True, False), path


async def test_an_answer_about_a_step_does_not_land_on_its_undo(shop, web):
    with pytest.raises(SagaFlowError) as raised:
        await shop.call("charge", invoice=7, cents=13)
    step_id, left_open = raised.value.step.id, await web.get("")
    await shop.flow.resolve(step_id, applied=True, by="colleague", result={"no invoice": 7})
    await shop.flow.undo(step_id)
    assert await shop.status(step_id) == "undo_failed"
    page = await web.post(f"steps/{step_id}/resolve", data={**hidden_fields(left_open), "applied": "yes"})
    assert (await shop.status(step_id), page.status_code) == ("undo_failed", 409) and "Look again" in page.text
    await web.post(f"steps/{step_id}/resolve", data={**hidden_fields(page), "applied": "yes"})
    assert await shop.status(step_id) == "undone"


async def test_undoing_everything_since_stops_an_open_saga(shop, web):
    run_id = (await shop.flow.call("saga_begin", {"goal": "Collect"})).value["run_id"]
    await shop.call("charge", invoice=1, cents=5, saga_run_id=run_id)
    preview = await post(web, "undo", since="30m")
    await post(web, "undo", id=field(preview, "id"), confirmed="yes")
    assert shop.effects == [["charge", 1, 5], ["refund", 1]]
    with pytest.raises(SagaFlowError, match="run_closed"):
        await shop.flow.call("saga_commit", {"run_id": run_id})
    assert "also stops 1 open saga" in preview.text


async def test_a_page_does_not_wait_for_ever_on_another_process(tmp_path, journal):
    shop, release = Shop(tmp_path, journal), asyncio.Event()

    @shop.flow.irreversible
    async def stall() -> None:
        await release.wait()

    async with shop.flow, local_console(journal, limits=Limits(wait=1)) as link:
        step_id = await shop.call("stall")
        try:
            async with http_client(base_url=link.partition("?")[0], follow_redirects=True) as web, asyncio.timeout(30):
                page = await web.post(f"steps/{step_id}/approve", data=hidden_fields(await web.get(link)))
        finally:
            release.set()
    assert page.status_code == 202 and f"process {os.getpid()}" in page.text and "has not finished" in page.text
