"""The command in a process of its own."""

import os
import subprocess
import sys


def in_new_process(code, *arguments, **environment):
    command = [sys.executable, "-c", f"import sys; from doppler_engine.cli.main import main; {code}", *arguments]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, encoding="utf-8", timeout=120, check=False
    )
