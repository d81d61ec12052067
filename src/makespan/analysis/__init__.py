"""Explains a run: its causal graph, critical path, findings and reports."""
