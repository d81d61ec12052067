"""Other tools' formats: reading them into runs, and writing runs as them."""
