import pytest

from feedline._system.units import count, duration, number, percent, size


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (duration(0), "0 s"),
        (duration(340e-6), "340 us"),
        (duration(0.0009999), "1 ms"),
        (duration(90), "90 s"),
        (duration(604800), "168 h"),
        (size(1000), "1,000 B"),
        (size(1.5 * 2**30), "1.5 GiB"),
        (number(1234567.8), "1,234,568"),
        (number(1e-9), "0"),
        (percent(0.004), "0.4%"),
        (percent(0.431), "43%"),
        (count(3, "epoch"), "3 epochs"),
        (count(2, "batch"), "2 batches"),
        (count(1, "batch"), "1 batch"),
        (count(2000, "worker process"), "2,000 worker processes"),
    ],
)
def test_quantities_read_naturally(written, expected):
    assert written == expected
