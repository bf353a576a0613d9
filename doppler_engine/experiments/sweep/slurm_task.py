"""What a task of a Slurm array runs. Its argument is the array's manifest."""

import json
import os
import signal
import sys
from pathlib import Path

from doppler_engine.experiments.sweep import slurm
from doppler_engine.experiments.sweep.mailbox import Mailbox
from doppler_engine.experiments.sweep.worker import run_unit
from doppler_engine.loading.devices import LocalRank


def main(path: Path) -> None:
    manifest = json.loads(path.read_text())
    index = os.environ["SLURM_ARRAY_TASK_ID"]
    mailbox, unit = Mailbox(Path(manifest["sweep"]), manifest["stops_on_failure"]), manifest["units"][int(index)]
    progress = mailbox.progress(unit)

    def requeue(*_: object) -> None:
        """Its time is nearly up. Every sample is saved already, so Slurm may end this process at any point."""
        if mailbox.progress(unit) > progress:
            try:
                slurm.call("scontrol", "requeue", f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}")
            except (OSError, slurm.SlurmError) as error:  # the sweep's process then submits it anew
                print(error, file=sys.stderr)

    signal.signal(signal.SIGUSR1, requeue)
    run_unit(mailbox, unit, LocalRank(0, 1, manifest["reserves_gpu"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
