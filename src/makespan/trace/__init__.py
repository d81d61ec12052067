"""The run: recording it, and reading it back. Importing this package loads no DuckDB."""
