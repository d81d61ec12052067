"""Where runs and history are kept."""

import os
from pathlib import Path


def home_folder() -> Path:
    """`MAKESPAN_HOME`, or else the user's data folder."""
    if chosen := os.environ.get("MAKESPAN_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # workers never need it

    return platformdirs.user_data_path("makespan")
