"""What the tests of several linear models use."""


def standard(x):
    return (x - x.mean(0)) / x.std(0, ddof=1)
