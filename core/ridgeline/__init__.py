"""The engine: settings, environments, agents, and runs on disk."""

import os

SNAPSHOT_VARIABLE = "RIDGELINE_SNAPSHOT"
"""Set for the processes that execute a run with user code, and inherited by their children."""

if SNAPSHOT_VARIABLE in os.environ:
    from ridgeline.common.snapshot_importer import mount_snapshot

    mount_snapshot()
