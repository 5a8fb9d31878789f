"""A saga behind a plain web handler, with no MCP client in sight.

python examples/web_handler.py
curl localhost:8000/orders -H 'Idempotency-Key: first' -d '{"seat": "12A", "cents": 4200}'
"""

from contextlib import asynccontextmanager

import uvicorn
from pydantic import BaseModel, PositiveInt
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from sagaflow_mcp import Refused, SagaFlow

flow = SagaFlow("box-office", journal=":memory:")  # like the two ledgers below; a real one leaves `journal` out
held: set[str] = set()
charges: list[int] = []


class Order(BaseModel):
    seat: str
    cents: PositiveInt


@flow.step(undo=held.discard, undo_retry_safe=True)
async def hold_seat(seat: str) -> str:
    if seat in held:
        raise Refused("that seat is taken")
    held.add(seat)
    return seat


@flow.step(undo=lambda cents: charges.append(-cents))
async def charge(cents: int) -> int:
    if cents > 10_000:
        raise Refused("the card was declined")
    charges.append(cents)
    return cents


@flow.saga
async def place_order(order: Order) -> str:
    seat = await hold_seat(order.seat)
    await charge(order.cents)
    return seat


async def post_order(request: Request) -> JSONResponse:
    try:
        order = await request.json()
    except ValueError:
        return JSONResponse({"error": "the body is not JSON"}, 400)
    attempt = await place_order.attempt(order, idempotency_key=request.headers.get("idempotency-key"))
    if attempt.ok:
        return JSONResponse({"seat": attempt.value, "run_id": attempt.run_id}, 200 if attempt.deduplicated else 201)
    status = {"invalid_arguments": 422, "refused": 409, "key_conflict": 409}.get(attempt.error.code, 503)
    return JSONResponse({"error": attempt.error.message, "run_id": attempt.run_id}, status)


@asynccontextmanager
async def lifespan(app: Starlette):
    async with flow:
        yield


app = Starlette(routes=[Route("/orders", post_order, methods=["POST"])], lifespan=lifespan)

if __name__ == "__main__":
    uvicorn.run(app)
