"""A fault after a decision is committed never reads as "not recorded"."""

import pytest
from mcp import Client

from sagaflow_mcp.engine import decisions, undo_requests
from sagaflow_mcp.model.errors import JournalError
from tests.console.support import field
from tests.http.support import AUTH, caller, receipt, token
from tests.http.test_client_approval import EMAIL, YES, Answering


@pytest.fixture
def fail_after(shop, monkeypatch):
    """Once `module.name` has recorded its decision, the key or the whole journal is lost."""

    async def fail(*_, **__):
        raise JournalError("nothing is written.")

    def arm(module, name, lost):
        record, engine = getattr(module, name), shop.flow.engine

        async def record_then_fail(*args, **kwargs):
            recorded = await record(*args, **kwargs)
            monkeypatch.setattr(engine, "ready", fail)
            if lost == "journal":
                monkeypatch.setattr(engine.journal, "read", fail)
            return recorded

        monkeypatch.setattr(module, name, record_then_fail)

    return arm


@pytest.mark.parametrize("door", ["api", "console"])
@pytest.mark.parametrize(
    ("verb", "lost"), [("approve", "key"), ("approve", "journal"), ("reject", "journal"), ("undo", "journal")]
)
async def test_it_is_202(shop, serve, fail_after, monkeypatch, door, verb, lost):
    async with caller(await serve(auth=AUTH), token("north", "approver")) as web:
        with shop.flow.scope(tenant="north"):
            step_id = await shop.call("charge", invoice=1, cents=5 if verb == "undo" else 60_000)
        page = await web.get(f"console/steps/{step_id}")
        if verb == "undo":
            path, body, form = "undo", {"ids": [step_id]}, {"id": step_id, "confirmed": "yes"}
            fail_after(undo_requests, "queue", lost)
        else:
            path, body = f"steps/{step_id}/{verb}", (form := {"digest": field(page, "digest")})
            fail_after(decisions, verb, lost)
        sent = {"json": body} if door == "api" else {"data": {**form, "csrf": field(page, "csrf")}}
        answer = await web.post(f"{door}/{path}", **sent)
        monkeypatch.undo()
        assert answer.status_code == 202 and "nothing is written" not in answer.text
        assert "cannot be used just now" in answer.text and await shop.status(step_id) != "proposed"


async def test_in_the_client_it_is_in_progress(shop, fail_after, monkeypatch):
    shop.flow.guarded.gateway.approve_in_client = True
    fail_after(decisions, "approve", "journal")
    async with Client(shop.flow.server, elicitation_callback=Answering(YES)) as one:
        result = await one.call_tool("send_email", EMAIL)
        monkeypatch.undo()
    assert receipt(result)["code"] == "in_progress" and "is recorded" in result.content[0].text
