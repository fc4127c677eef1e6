"""The entry point of `python -m nsbench`."""

from nsbench.experiments.main import main

main()
