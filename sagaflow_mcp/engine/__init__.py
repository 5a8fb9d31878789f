"""Steps, unwinding, proposals, recovery, durable runs and the outbox, for every way in."""
