"""Stack traces, CPU profiles and memory profiles of a job's processes.

A request goes from `client` to the job's `hub`, and on to the `agent` of each target's node. The hub and the
agents are processes of their own, so they answer while the driver or a worker holds the GIL.
"""
