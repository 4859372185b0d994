from dataclasses import replace
from math import inf

import numpy as np
import pytest
from support.training import make_square_sample

from multibox.data.statistics import DatasetStatistics

IMAGE_SIZE = (1000, 1000)


def test_size_spread_is_measured_within_each_class():
    def measure_spread(samples):
        return DatasetStatistics.from_samples(samples).size_spread

    two_classes = [make_square_sample(IMAGE_SIZE, 10, 600)] * 100
    assert measure_spread(two_classes) == pytest.approx(0, abs=1e-9)
    two_sizes = [make_square_sample(IMAGE_SIZE, 10), make_square_sample(IMAGE_SIZE, 40)] * 100
    assert measure_spread(two_sizes) == pytest.approx(np.log(2), rel=0.01)
    assert measure_spread(two_classes[:10]) == inf


def test_crowd_regions_are_excluded():
    sample = replace(make_square_sample(IMAGE_SIZE, 10, 600), crowd=np.array([False, True]))
    statistics = DatasetStatistics.from_samples([sample])
    assert 500 * statistics.measure_object_scales().large == pytest.approx(5)
