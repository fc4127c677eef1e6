"""For contributors: saves finished runs as the reference results of their agents.

  python experiments/publish.py runs/reference

It writes into the package, and keeps the results of other agents.
"""

from pathlib import Path

from nsbench.experiments.cli import binary


def main(first_directory: str, *other_directories: str) -> None:
    from nsbench.experiments.reports import collection, reference

    directories = list(map(Path, (first_directory, *other_directories)))
    data = collection.collect_report_data(directories, reference.OPTIONS)
    for path in reference.save_reference(data):
        print(f"Wrote {path}")


if __name__ == "__main__":
    binary.run_command(main)
