import numpy as np
import pytest

from simulation.core.quantiles import median, percentiles, quantiles


@pytest.mark.parametrize("size", [1, 2, 3, 10, 101, 2113])
def test_they_are_numpys_to_the_bit(size):
    rng = np.random.default_rng(size)
    values, levels = rng.lognormal(5, 2, size).round(1), rng.random((2, 30))
    percents = [0, 1, 50, 90, 95, 99, 99.9, 100]
    assert percentiles(values, percents).tolist() == np.percentile(values, percents).tolist()
    assert quantiles(np.sort(values), levels).tolist() == np.quantile(values, levels).tolist()
    assert median(values) == np.median(values)
