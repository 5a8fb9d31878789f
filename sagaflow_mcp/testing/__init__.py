"""What users test their own tools and journals with."""

from sagaflow_mcp.testing.clock import ManualClock
from sagaflow_mcp.testing.conformance import JOURNAL_CASES, check_journal
from sagaflow_mcp.testing.memory import MemorySink, memory_flow
from sagaflow_mcp.testing.undo import prove_undo

__all__ = ["JOURNAL_CASES", "ManualClock", "MemorySink", "check_journal", "memory_flow", "prove_undo"]
