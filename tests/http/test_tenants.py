"""Several users of one server: what each token may see and do."""

import pytest

from tests.console.support import field
from tests.http.support import AUTH, ERAS, agent, caller, receipt, token

EMAIL = {"to": "private@example.com", "body": "Hi"}


@pytest.fixture
async def url(serve):
    return await serve(auth=AUTH)


@pytest.fixture
async def north(url):
    """The receipts of north's charge and of its proposal."""
    async with agent(url, token("north", "agent")) as one:
        charged = await one.call_tool("charge", {"invoice": 987654321, "cents": 5, "idempotency_key": "k"})
        return receipt(charged), receipt(await one.call_tool("send_email", EMAIL))


def decisions(charged, proposed, digest):
    return [
        (f"steps/{proposed['step_id']}/approve", {"digest": digest}),
        (f"steps/{proposed['step_id']}/approve", {"digest": digest, "arguments": {"to": "b", "body": ""}}),
        (f"steps/{proposed['step_id']}/reject", {}),
        (f"steps/{charged['step_id']}/resolve", {"applied": True}),
        (f"runs/{charged['run_id']}/dismiss", {}),
        ("undo", {"ids": [charged["step_id"]]}),
        ("undo", {"ids": [proposed["run_id"]], "preview": True}),
    ]


async def digest_of(url, proposed):
    async with caller(url, token("north", "approver")) as web:
        return (await web.get(f"/api/steps/{proposed['step_id']}")).json()["digest"]


@pytest.mark.parametrize("mode", ERAS)
async def test_an_agent_meets_nothing_of_another_tenant(shop, url, north, mode):
    charged, proposed = north
    async with agent(url, token("south", "agent"), mode=mode) as one:
        for query in ({}, {"query": "987654321"}, {"status": "proposed"}, {"tool": "charge"}):
            assert (await one.call_tool("saga_history", query)).structured_content["steps"] == []
        for name, arguments in [
            ("saga_show", {"id": charged["step_id"]}),
            ("saga_show", {"id": proposed["run_id"]}),
            ("saga_undo", {"ids": [charged["step_id"]]}),
            ("saga_commit", {"run_id": proposed["run_id"]}),
            ("charge", {"invoice": 1, "cents": 5, "saga_run_id": proposed["run_id"]}),
        ]:
            found = receipt(await one.call_tool(name, arguments))
            assert (found["code"], found["step_id"]) == ("not_found", None), name
        own = receipt(await one.call_tool("charge", {"invoice": 987654321, "cents": 5, "idempotency_key": "k"}))
        shown = (await one.call_tool("saga_show", {"id": own["step_id"]})).structured_content
    assert not own["replayed"] and shown["actor"] == "assistant" and len(shop.effects) == 2


async def test_an_approver_meets_nothing_of_another_tenant(shop, url, north):
    charged, proposed = north
    digest = await digest_of(url, proposed)
    async with caller(url, token("south", "approver")) as web:
        for path in ("api/inbox", "api/steps", "api/steps?query=invoice", "console/", "console/timeline"):
            page = await web.get(path)
            assert page.status_code == 200 and charged["run_id"] not in page.text and "private@" not in page.text
        csrf = field(page, "csrf")
        for path in (f"steps/{proposed['step_id']}", f"runs/{charged['run_id']}", f"?decided={charged['step_id']}"):
            assert [(await web.get(f"{part}/{path}")).status_code for part in ("api", "console")] == [404, 404]
        for path, body in decisions(charged, proposed, digest):
            assert (await web.post(f"api/{path}", json=body)).json()["code"] == "not_found"
            form = {"csrf": csrf, "digest": digest, "applied": "yes", "id": charged["step_id"], "confirmed": "yes"}
            assert (await web.post(f"console/{path}", data=form)).status_code == 404
        assert (await web.post(f"console/steps/{proposed['step_id']}/continue", data=form)).status_code == 404
        everything = await web.post("console/undo", data={"csrf": csrf, "since": "1d", "confirmed": "yes"})
        assert "Nothing to undo" in everything.text
    assert (await shop.status(proposed["step_id"]), len(shop.effects)) == ("proposed", 1)


@pytest.mark.parametrize(("bearer", "status"), [(token("north", "agent"), 403), ("not-a-token", 401), (None, 401)])
async def test_only_an_approvers_token_decides(shop, url, north, bearer, status):
    charged, proposed = north
    async with caller(url, bearer) as web:
        for path, body in decisions(charged, proposed, await digest_of(url, proposed)):
            for part in ("api", "console"):
                assert (await web.post(f"{part}/{path}", json=body)).status_code == status
        for path in ("api/inbox", f"api/steps/{proposed['step_id']}", "console/", "console/timeline"):
            assert (await web.get(path)).status_code == status
        assert (await web.post("console/sign-in", data={"token": bearer or ""})).status_code == status
        assert ((await web.post("mcp", json={})).status_code == 401) == (status == 401)
    assert (await shop.status(proposed["step_id"]), len(shop.effects)) == ("proposed", 1)


async def test_the_api_approves_and_undoes_as_the_tokens_actor(shop, url, north):
    charged, proposed = north
    approve = f"api/steps/{proposed['step_id']}/approve"
    async with caller(url, token("north", "approver")) as web:
        assert [step["step_id"] for step in (await web.get("api/inbox")).json()["steps"]] == [proposed["step_id"]]
        good = {"digest": await digest_of(url, proposed)}
        for body in (b"{", b"[]", b"{}", b"\xff", b'{"digest": 1}', b'{"digest": "x", "by": "other"}'):
            assert (await web.post(approve, content=body)).json()["code"] == "invalid_arguments"
        assert (await web.post(approve, json={"digest": "stale"})).status_code == 409
        done = (await web.post(approve, json=good)).json()
        assert (done["status"], done["approver"]) == ("completed", "reviewer")
        assert (await web.post(approve, json=good)).status_code == 409
        for preview, effects in ((True, 2), (False, 3)):
            report = (await web.post("api/undo", json={"ids": [charged["run_id"]], "preview": preview})).json()
            assert (report["undone"], len(shop.effects)) == ([charged["step_id"]], effects)


async def test_an_approver_signs_in_to_the_console_and_out_again(shop, url, north):
    async with caller(url, follow_redirects=True) as web:
        assert (await web.get("console", params={"token": token("north", "approver")})).status_code == 401
        inbox = await web.post("console/sign-in", data={"token": token("north", "approver")})
        assert "private@example.com" in inbox.text and (await web.get("api/inbox")).status_code == 401
        form = {name: field(inbox, name) for name in ("csrf", "digest")}
        assert "has run" in (await web.post(f"console/steps/{north[1]['step_id']}/approve", data=form)).text
        assert (await web.post("console/sign-out", data=form)).status_code == 401
    assert shop.effects[1:] == [["email", *EMAIL.values()]]


async def test_a_session_is_of_no_use_to_a_namesake_in_another_tenant(url):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    headers = {"Accept": "application/json, text/event-stream"}
    async with caller(url, token("north", "agent")) as owner, caller(url, token("south", "agent")) as other:
        opened = await owner.post(
            "mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}, headers=headers
        )
        headers["Mcp-Session-Id"] = opened.headers["mcp-session-id"]
        ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
        assert [(await web.post("mcp", json=ping, headers=headers)).status_code for web in (other, owner)] == [404, 200]
