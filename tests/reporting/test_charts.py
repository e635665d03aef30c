import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.reporting.charts import Axis


@given(minimum=st.floats(1e-3, 1e15), ratio=st.floats(1, 1e6))
def test_logarithmic_axis_covers_values_and_maps_geometric_mean_to_midpoint(minimum, ratio):
    maximum = minimum * ratio
    axis = Axis.from_values([minimum, maximum], 100, is_logarithmic=True)
    start, end = axis.to_pixel(minimum), axis.to_pixel(maximum)
    assert 0 <= start <= end <= 100
    assert axis.to_pixel(minimum * ratio**0.5) == pytest.approx((start + end) / 2, abs=0.11)
