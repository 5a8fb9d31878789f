"""`sagaflow-mcp demo`: a refund desk in a process of its own, and a scripted agent that uses it."""
