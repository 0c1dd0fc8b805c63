import io
import math
import sys

import pytest

from raymega.tracking.curve import plot

FALLING = [(step, 2 + 6 * math.exp(-step / 40)) for step in range(1, 201)]


@pytest.fixture(params=["utf-8", "ascii"])
def draw(request):
    def draw(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding=request.param))
            picture = plot(*arguments)
        assert picture.isascii() == (request.param == "ascii")
        return picture.splitlines()

    return draw


def test_a_falling_loss_runs_from_top_left_to_bottom_right(draw):
    lines = draw(FALLING, 60, 12)
    assert (lines[0].split()[0], lines[-3].split()[0]) == ("7.85", "2.04")
    assert lines[-1].split() == ["1", "50", "100", "150", "200"]
    ends = [len(line) for line in lines[:-2]]
    assert ends == sorted(ends)
    assert ends[0] < 10
    assert ends[-1] == 60


@pytest.mark.parametrize(
    "points",
    [
        [(7, 3.0)],
        [(1, 0.0), (2, 0.0)],
        [(1, 1e30), (2, math.nan), (3, -1e30), (4, math.inf)],
        [(1, 1.0), (2, 1.0 + 1e-15)],
        [(step * 10**7, step % 7) for step in range(5000)],
    ],
)
@pytest.mark.parametrize(("width", "height"), [(24, 5), (80, 20)])
def test_any_curve_fits_its_box(draw, points, width, height):
    lines = draw(points, width, height)
    assert len(lines) == height
    assert max(map(len, lines)) == width


def test_nothing_finite_draws_nothing():
    assert plot([], 40, 10) == plot([(1, math.nan)], 40, 10) == ""
