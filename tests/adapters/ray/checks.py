"""Runs the programs in `programs/`, whose checks become tests here."""

import re
import shutil
from pathlib import Path

from tests.support.programs import run_script

PROGRAMS = Path(__file__).with_name("programs")


def checks_in(program):
    return re.findall(r"^def (check_\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


def run_program(program, folder, *options, **keywords):
    shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
    return run_script(folder / program, *options, timeout_s=560, **keywords)
