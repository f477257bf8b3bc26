"""GPTQ's inner loop."""

import numpy as np
import pytest

from hubquant_kernels import sweep_group, updated_weights
from hubquant_kernels.cpu import INSTRUCTION_SETS


def arrays(group, rows):
    rng = np.random.default_rng(0)
    weights, carried = rng.normal(0, 1, (group, rows)), rng.normal(0, 0.1, (group, rows))
    feedback = rng.normal(0, 0.05, (group, group))
    scales = rng.uniform(0.3, 0.6, rows) * rng.choice([-1, 1], rows)
    return [each.astype(np.float32) for each in (weights, carried, feedback, scales, -4 * scales)]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("group", "rows"), [(32, 1), (64, 64), (128, 131)])
def test_each_column_makes_up_for_the_errors_before_it(instruction_set, group, rows):
    weights, carried, feedback, scales, biases = given = arrays(group, rows)
    codes, errors = sweep_group(3, *given, instruction_set=instruction_set)
    assert np.allclose(errors, weights - (codes * scales + biases), atol=1e-5)
    wanted = (weights + carried + np.tril(feedback, -1) @ errors - biases) / scales
    assert np.abs(codes - wanted.clip(0, 7)).max() < 0.5001
    assert errors.tobytes() == sweep_group(3, *given, instruction_set="portable")[1].tobytes()


@pytest.mark.parametrize("short", range(5))
def test_arrays_that_do_not_match_are_refused(short):
    with pytest.raises(ValueError, match="sizes do not match"):
        sweep_group(3, *(each[:-1] if number == short else each for number, each in enumerate(arrays(32, 8))))


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_with_levels_each_code_is_the_nearest_of_them(instruction_set):
    weights, carried, feedback, scales, biases = given = arrays(16, 131)
    levels = np.array([0, 1, 4, 5, 9])
    codes, errors = sweep_group(4, *given, levels.tolist(), instruction_set=instruction_set)
    assert np.allclose(errors, weights - (codes * scales + biases), atol=1e-5)
    wanted = (weights + carried + np.tril(feedback, -1) @ errors - biases) / scales
    assert set(codes.flat) == set(levels)
    assert np.allclose(np.abs(codes - wanted), np.abs(levels - wanted[..., None]).min(-1), atol=1e-4)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_each_group_of_a_block_has_its_own_range(instruction_set):
    weights, carried, feedback, scales, _ = arrays(96, 131)
    scales = scales * np.float32([[1], [0.5], [2]])
    codes, errors = sweep_group(3, weights, carried, feedback, scales, -4 * scales, instruction_set=instruction_set)
    scales = scales.repeat(32, axis=0)
    assert np.allclose(errors, weights - (codes - 4.0) * scales, atol=1e-5)
    wanted = (weights + carried + np.tril(feedback, -1) @ errors) / scales + 4
    assert np.abs(codes - wanted.clip(0, 7)).max() < 0.5001


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("columns", "rows"), [(16, 1), (64, 64), (128, 131)])
def test_the_updated_weights_are_what_exact_rounding_would_give(instruction_set, columns, rows):
    weights, carried, feedback = given = arrays(columns, rows)[:3]
    updated = updated_weights(*given, instruction_set=instruction_set)
    assert np.allclose(updated.T, weights + carried + np.tril(feedback, -1) @ (weights - updated.T), atol=1e-5)
    assert updated.tobytes() == updated_weights(*given, instruction_set="portable").tobytes()


@pytest.mark.parametrize("columns", [0, 24, 144])
def test_a_block_that_the_kernel_has_no_room_for_is_refused(columns):
    with pytest.raises(ValueError, match="unsupported scheme"):
        updated_weights(*arrays(columns, 8)[:3])
