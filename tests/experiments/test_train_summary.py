import pandas as pd

from nsbench.experiments.cli.train_summary import describe_problem_seeds


def test_describe_problem_seeds_limits_the_lines_for_diverged_seeds():
    seed_runs = pd.DataFrame({"seed": range(1024), "failed": False, "diverged": 2})
    lines = describe_problem_seeds(seed_runs)
    assert len(lines) == 9 and "1,024 seeds diverged, on 2,048 steps" in lines[-1]
