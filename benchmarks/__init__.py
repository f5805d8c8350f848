"""Longtrail beside TRL, on the same work in one run. See docs/performance.md."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# For both sides. Without huge pages, the peer spends half its time in page faults on a virtual machine.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
