"""Inputs, and their right answers in double precision, from NumPy alone."""

from typing import Any, Callable, Iterator, List, Tuple

import numpy as np

from .protocol import HALF, SINGLE, Check

STEPS, RATE = 5, 0.1


def checks(trial: Any, on_gpu: bool) -> Iterator[Check]:
    """What each framework that is held to these answers has to compute."""
    yield "matrix product", SINGLE, lambda: trial.product("float32")
    yield "convolution", SINGLE, trial.convolution
    yield "reduction", SINGLE, trial.reduction
    if on_gpu:
        yield "half precision", HALF, lambda: trial.product("float16")
    yield "training", SINGLE, trial.training


def inputs(*shapes: Tuple[int, ...]) -> List[Any]:
    random = np.random.RandomState(0)
    return [random.uniform(-1, 1, shape).astype("float32") for shape in shapes]


def error(found: Any, right: Any) -> float:
    if np.shape(found) != np.shape(right):
        return float("inf")
    return float(np.abs(np.asarray(found, "float64") - right).max() / np.abs(right).max())


def product(left: Any, right: Any) -> Any:
    return np.einsum("ij,jk->ik", left.astype("float64"), right.astype("float64"))


def convolution(image: Any, kernel: Any) -> Tuple[Any, Any, Any]:
    """NHWC and HWIO, unpadded: the output, and the gradients of half its squared sum."""
    image, kernel = image.astype("float64"), kernel.astype("float64")
    rows, columns = image.shape[1] - 2, image.shape[2] - 2
    windows = [(y, x, np.s_[:, y : y + rows, x : x + columns]) for y in range(3) for x in range(3)]
    output = sum(np.einsum("nhwi,io->nhwo", image[window], kernel[y, x]) for y, x, window in windows)
    by_image, by_kernel = np.zeros_like(image), np.zeros_like(kernel)
    for y, x, window in windows:
        by_image[window] += np.einsum("nhwo,io->nhwi", output, kernel[y, x])
        by_kernel[y, x] = np.einsum("nhwi,nhwo->io", image[window], output)
    return output, by_image, by_kernel


def training_error(gradient: Callable[[Any, Any, Any], Any]) -> float:
    """Fit tanh(x @ w) to y by mean squared error, with the framework's gradients and with exact ones."""
    x, y, start = inputs((64, 16), (64, 4), (16, 4))
    found, right = start, start.astype("float64")
    for _ in range(STEPS):
        found = (found - RATE * np.asarray(gradient(found, x, y))).astype("float32")
        output = np.tanh(product(x, right))
        right = right - RATE * product(x.T, 2 * (output - y) * (1 - output**2) / y.size)
    return error(found - start, right - start) / 4  # small steps magnify rounding
