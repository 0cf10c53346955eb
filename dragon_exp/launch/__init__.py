"""From overrides to running ranks. `run.launch` shows the steps in order."""
