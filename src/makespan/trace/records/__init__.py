"""The journal's records. Each class is one file of JSON lines, `journal/<table>.jsonl`."""
