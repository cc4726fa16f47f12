import numpy as np
import pytest

import gradkiln as gk

WEIGHTS = np.array([[0, 1, 3, 0, 4, 0], [5, 0, 0, 2, 2, 1]], "float32")
CHANCES = WEIGHTS / WEIGHTS.sum(1, keepdims=True)
DRAWS = 20_000
TOLERANCE = 4 * 0.5 / DRAWS**0.5  # Four standard deviations.


def shares(samples):
    return np.bincount(samples, minlength=6) / len(samples)


def test_each_row_follows_its_weights():
    drawn = gk.multinomial(WEIGHTS, DRAWS, True, generator=gk.random.default_rng(0)).numpy()
    found = np.array([shares(row) for row in drawn])
    assert drawn.dtype == np.int64 and not found[WEIGHTS == 0].any()
    np.testing.assert_allclose(found, CHANCES, atol=TOLERANCE)


def test_without_replacement_each_draw_is_from_what_is_left():
    chances = CHANCES[1]
    drawn = gk.tensor(np.tile(chances, (DRAWS, 1))).multinomial(4, generator=gk.random.default_rng(0)).numpy()
    assert (np.sort(drawn) == [0, 3, 4, 5]).all()
    odds = chances / (1 - chances)
    np.testing.assert_allclose(shares(drawn[:, 0]), chances, atol=TOLERANCE)
    np.testing.assert_allclose(shares(drawn[:, 1]), chances * (odds.sum() - odds), atol=TOLERANCE)


def test_compiled_draws_are_the_eager_ones_at_any_size():
    def draw(weights):
        return [weights.multinomial(1), weights.multinomial(2), weights.multinomial(9, True), weights[0].multinomial(2)]

    compiled = gk.jit(draw, dynamic_axes={"weights": {0: "rows", 1: "items"}}, max_sizes={"rows": 4, "items": 8})
    runs = []
    for function in draw, compiled:
        gk.random.seed(0)
        inputs = [gk.tensor(weights) for weights in (WEIGHTS, WEIGHTS, WEIGHTS[1:, :5])]
        runs.append([[part.tolist() for part in function(weights)] for weights in inputs])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1] and compiled.compile_count == 1
    with pytest.raises(ValueError, match="not negative"):
        compiled(gk.tensor(WEIGHTS - 0.5))


@pytest.mark.parametrize(
    ("weights", "count", "message"),
    [
        ([1.0, np.nan], 1, "finite"),
        ([1.0, np.inf], 1, "finite"),
        ([2.0, -1.0], 1, "not negative"),
        ([[1.0, 1.0], [0.0, 0.0]], 1, "not all zero"),
        ([1.0, 0.0], 2, "fewer weights above 0"),
        ([1.0, 1.0], 3, "cannot take 3"),
        ([1.0, 1.0], 0, "cannot take 0"),
        ([[[1.0]]], 1, "vector"),
        ([1, 2], 1, "astype"),
    ],
)
def test_bad_arguments(weights, count, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gk.multinomial(gk.tensor(weights), count)
