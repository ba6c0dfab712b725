"""The two groups of healthy runs."""

QUIET, NOISY = [], []


def quiet(scenario):
    QUIET.append(scenario)
    return scenario


def noisy(scenario):
    NOISY.append(scenario)
    return scenario
