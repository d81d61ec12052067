"""Wires a service, the adapters and a run together."""
