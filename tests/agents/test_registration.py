import nsbench


def test_registration_includes_every_built_in_filter():
    assert {"averages", "change_point", "gru", "single_hypothesis"} <= set(nsbench.FILTERS)


def test_registration_includes_every_built_in_detector():
    expected = {"episodes", "linear", "probes", "residuals", "steps", "tabular", "truth"}
    assert expected <= set(nsbench.DETECTORS)
