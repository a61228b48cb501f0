"""Asks PyTorch's cuDNN for the behaviours that the tests' stand-in GPU imitates."""

import ctypes
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import nn

_EPSILON = 0.25  # large, so that it shows whether it was added
_ACCEPTS, _REFUSES, _REPEATS = "accepts it", "refuses it", "repeats its bits"


class Question(NamedTuple):
    subject: str
    imitated: str | None  # how the answer starts; None where the stand-in does not depend on it
    answer: Callable[[], str]


def ask() -> bool:
    """Whether cuDNN does as the stand-in does."""
    if not torch.cuda.is_available():
        print("  not run, since PyTorch finds no CUDA device")
        return True
    print(f"  cuDNN {torch.backends.cudnn.version()} on {torch.cuda.get_device_name()}")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # or determinism refuses every product
    agrees = True
    for subject, imitated, answer in _QUESTIONS:
        # A process for each, since a kernel that meets an empty tensor may crash or spoil the CUDA context.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                found = pool.submit(answer).result()
            except BrokenExecutor:
                found = "crashes"
            except RuntimeError as error:
                found = f"fails with {str(error).splitlines()[0]}"
        differs = imitated is not None and not found.startswith(imitated)
        print(f"  {subject}: {found}{f'. MISMATCH: the stand-in {imitated}' if differs else ''}")
        agrees &= not differs
    return agrees


def _batch_norm(rows: int, side: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The input, the variance that cuDNN reports, and what it saves for its gradient."""
    x = 3 * torch.randn(rows, 4, side, side).cuda()
    scale, offset, mean, variance = (torch.ones(4).cuda() for _ in range(4))
    _, _, saved, _ = torch.cudnn_batch_norm(x, scale, offset, mean, variance, True, 1.0, _EPSILON)
    return x.cpu(), variance.cpu(), saved.cpu()


def _saved() -> str:
    x, _, saved = _batch_norm(8, 3)
    is_inverse = torch.allclose(saved, (x.var((0, 2, 3), correction=0) + _EPSILON).rsqrt(), rtol=1e-4)
    return "saves 1/sqrt(variance + epsilon)" if is_inverse else f"saves {saved.tolist()}"


def _variance_of_one_value() -> str:
    _, variance, _ = _batch_norm(1, 1)
    return "gives NaN" if variance.isnan().all() else f"gives {variance.tolist()}"


def _batch_norm_without_rows() -> str:
    return f"gives a variance of {_batch_norm(0, 3)[1].tolist()}"


def _sequences(steps: int, lengths: Sequence[int]) -> str:
    """PyTorch's RNNs keep empty inputs from cuDNN, so this describes them to its library as TensorFlow does."""
    library, descriptor = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}"), ctypes.c_void_p()
    if status := library.cudnnCreateRNNDataDescriptor(ctypes.byref(descriptor)):
        raise RuntimeError(f"cuDNN's status {status}")
    float32, time_major_padded, width = 0, 0, 8
    array, filler = (ctypes.c_int * max(len(lengths), 1))(*lengths), ctypes.c_float()
    status = library.cudnnSetRNNDataDescriptor(
        descriptor, float32, time_major_padded, steps, len(lengths), width, array, ctypes.byref(filler)
    )
    return f"{_REFUSES}, with status {status}" if status else _ACCEPTS


def _layout(kind: type[nn.LSTM | nn.GRU]) -> str:
    """Computes the layer from cuDNN's flat buffer of weights, read as the stand-in reads it."""
    torch.backends.cudnn.allow_tf32 = False
    width, units, is_lstm = 8, 16, kind is nn.LSTM
    layer, x = kind(width, units).cuda(), torch.randn(5, 3, width)
    height = (4 if is_lstm else 3) * units
    sizes = [height * width, height * units, height, height]
    flat = torch.empty(0).cuda().set_(layer.weight_ih_l0.untyped_storage()).cpu()
    if len(flat) != sum(sizes):
        return f"has {len(flat)} weights, not {sum(sizes)}"
    for_input, for_state, input_bias, state_bias = flat.split(sizes)
    h = c = torch.zeros(3, units)
    for step in x:
        a, b = step @ for_input.view(height, -1).T + input_bias, h @ for_state.view(height, -1).T + state_bias
        if is_lstm:
            i, f, g, o = (a + b).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            r, z, _ = (a + b).sigmoid().chunk(3, 1)
            h = z * h + (1 - z) * (a[:, -units:] + r * b[:, -units:]).tanh()
    error = (layer(x.cuda())[0][-1].detach().cpu() - h).abs().max()
    return f"has the gates {'i, f, g, o' if is_lstm else 'r, z, n'}" if error < 1e-4 else f"is off by {error:.2g}"


def _deterministic_gradient(make: Callable[[], nn.Module], shape: Sequence[int], is_training: bool = True) -> str:
    torch.use_deterministic_algorithms(True)
    layer, x = make().cuda().train(is_training), torch.randn(shape).cuda().requires_grad_()

    def gradients() -> tuple[torch.Tensor, ...]:
        y = layer(x)
        return torch.autograd.grad((y[0] if isinstance(y, tuple) else y).sin().sum(), [x, *layer.parameters()])

    first = gradients()
    return _REPEATS if all(all(map(torch.equal, first, gradients())) for _ in range(5)) else "varies"


def _under_determinism(subject: str, imitated: str | None, *arguments: object) -> Question:
    return Question(f"{subject} under determinism", imitated, functools.partial(_deterministic_gradient, *arguments))


_IMAGES, _NORM = (32, 16, 28, 28), functools.partial(nn.BatchNorm2d, 16)
_QUESTIONS = [
    Question("BatchNorm, for its gradient", "saves 1/sqrt(variance + epsilon)", _saved),
    Question("BatchNorm's variance of one value a channel", "gives NaN", _variance_of_one_value),
    Question("BatchNorm on no rows", None, _batch_norm_without_rows),
    Question("An RNN on sequences of unequal lengths", _ACCEPTS, functools.partial(_sequences, 3, [3, 1])),
    Question("An RNN on no rows", _REFUSES, functools.partial(_sequences, 3, [])),
    Question("An RNN on no steps", _REFUSES, functools.partial(_sequences, 0, [0, 0])),
    # The stand-in refuses this, to be safe. cuDNN 9.19 takes the description.
    Question("An RNN on one sequence of length zero", None, functools.partial(_sequences, 3, [3, 0])),
    Question("An LSTM's buffer of weights", "has the gates i, f, g, o", functools.partial(_layout, nn.LSTM)),
    Question("A GRU's buffer of weights", "has the gates r, z, n", functools.partial(_layout, nn.GRU)),
    _under_determinism("BatchNorm's gradient", _REPEATS, _NORM, _IMAGES),
    _under_determinism("A frozen BatchNorm's gradient", None, _NORM, _IMAGES, False),
    _under_determinism("A convolution's gradient", _REPEATS, functools.partial(nn.Conv2d, 16, 16, 3), _IMAGES),
    _under_determinism("An LSTM's gradient", _REPEATS, functools.partial(nn.LSTM, 64, 64), (50, 32, 64)),
]
