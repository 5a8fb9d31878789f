"""An answer about a step, sent late or twice, is not taken for one about its undo."""

import pytest

from tests.http.support import AUTH, agent, caller, receipt, token


@pytest.mark.parametrize("late", [{"result": {"no invoice": 7}}, {"status": "unknown"}])
async def test_a_late_resolve_does_not_mark_the_step_undone(shop, serve, late):
    url = await serve(auth=AUTH)
    async with agent(url, token("north", "agent")) as one:
        step_id = receipt(await one.call_tool("charge", {"invoice": 7, "cents": 13}))["step_id"]
    async with caller(url, token("north", "approver")) as web:
        resolve = f"/api/steps/{step_id}/resolve"
        await web.post(resolve, json={"applied": True, "result": {"no invoice": 7}})
        await web.post("/api/undo", json={"ids": [step_id]})
        assert (await web.post(resolve, json={"applied": True, **late})).status_code == 409
        assert await shop.status(step_id) == "undo_failed"
        assert (await web.post(resolve, json={"applied": True, "status": "undo_failed"})).json()["status"] == "undone"
