"""Shows which jobs of a sweep, or which runs, are done, running, queued or failed.

nsbench status runs/core
"""

import os
from pathlib import Path

from nsbench.experiments.cli import binary


def main(first_directory: str, *other_directories: str) -> None:
    from nsbench.experiments.sweeps import job_status, slurm_queue
    from nsbench.storage.discovery import find_results

    for directory in (first_directory, *other_directories):
        sweeps, runs = find_results(Path(directory))
        for sweep in sweeps:
            jobs = job_status.get_sweep_status(sweep)
            if len(sweeps) + len(runs) > 1 or other_directories:
                print(f"\n{os.path.relpath(sweep.directory)}")
            lines = job_status.summarize_jobs(jobs, sweep)
            if (state := slurm_queue.read_queue(sweep.directory)) and state.hold_message:
                lines.insert(-1, state.hold_message)
            print(job_status.format_table(jobs), *lines, sep="\n")
        if runs:
            jobs = [job_status.get_run_status(run, os.path.relpath(run.directory)) for run in runs]
            print(job_status.format_table(jobs), *job_status.summarize_jobs(jobs, None), sep="\n")


if __name__ == "__main__":
    binary.run_command(main)
