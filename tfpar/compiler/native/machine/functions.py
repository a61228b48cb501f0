"""Elementary functions of float32 registers, within a few roundings; bfloat16; and Philox.

The polynomials are fitted here, to Python's own functions.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tfpar.compiler.native.machine.assembly import FLOAT, INT, UINT, ULONG, USHORT, Operand, Register, where

_LN2_HIGH = 0.693359375  # so few bits that its products with exponents are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the lowest bits


def maximum(a: Register, b: Operand) -> Register:
    """A NaN in `a` is kept. One in `b` is not."""
    return where(a < b, b, a)


def minimum(a: Register, b: Operand) -> Register:
    return where(a > b, b, a)


def clip(a: Register, low: Operand, high: Operand) -> Register:
    return minimum(maximum(a, low), high)


def exp(x: Register) -> Register:
    excess, first, second = _reduced(x)
    return (excess + 1) * first * second


def expm1(x: Register) -> Register:
    excess, first, second = _reduced(x)
    return where(x.call("fabs") < 0.34, excess, (excess + 1) * first * second - 1)


def log(x: Register) -> Register:
    """Of 2^exponent * m, where m is between the roots of 1/2 and 2, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    shifted = x.bits_as(INT) - 0x3F3504F3
    exponent, m = (shifted >> 23).cast(FLOAT), ((shifted & 0x7FFFFF) + 0x3F3504F3).bits_as(FLOAT)
    s = (m - 1) / (m + 1)
    series = (s * s * s).call("fma", _polynomial(s * s, [2 / n for n in (3, 5, 7, 9)]), s + s)
    found = exponent.call("fma", _LN2_HIGH, exponent.call("fma", _LN2_LOW, series))
    return where(x.equals(0), -math.inf, where(x < 0, math.nan, where(x < math.inf, found, x)))


def log1p(x: Register) -> Register:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1
    return where(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def sigmoid(x: Register) -> Register:
    return 1 / (1 + exp(-x))


def tanh(x: Register) -> Register:
    excess, power, _ = _reduced(minimum(x.call("fabs"), 10) * 2, in_two=False)
    grown = excess.call("fma", power, power - 1)
    return (grown / (grown + 2)).call("copysign", x)


def erfc(x: Register) -> Register:
    size = minimum(x.call("fabs"), 10.0)
    t = 1 / size.call("fma", 0.5, 1)
    tail = exp(-(size * size)) * (t * _polynomial(t - 0.5, _fitted(_scaled_erfc, 1 / 6 - 0.5, 0.5, 9)))
    return where(x < 0, 2 - tail, tail)


def erf(x: Register) -> Register:
    near_zero = x * _polynomial(x * x, _fitted(_erf_over_x, 0, 0.5, 5))
    return where(x * x < 0.5, near_zero, (1 - erfc(x.call("fabs"))).call("copysign", x))


def bfloat16_bits(x: Register) -> Register:
    return (to_bfloat16(x).bits_as(UINT) >> 16).cast(USHORT)


def from_bfloat16_bits(bits: Register) -> Register:
    return (bits.cast(UINT) << 16).bits_as(FLOAT)


def to_bfloat16(x: Register) -> Register:
    """The nearest one, and of two the even one, as a float32."""
    bits = x.bits_as(UINT)
    return where(x.equals(x), ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).bits_as(FLOAT), math.nan)


def bfloat16_pair(first: Register, second: Register) -> Register:
    """Both in the bits of one float32."""
    return ((to_bfloat16(first).bits_as(UINT) >> 16) | to_bfloat16(second).bits_as(UINT)).bits_as(FLOAT)


def philox(key: Register, low: Register, high: Register) -> list[Register]:
    """The four 32-bit words of Philox 4x32-10, for a key and the two halves of a counter.

    Each word is kept in the lower half of 64 bits, from where a processor multiplies it into all 64.
    """
    words, keys = [low, low >> 32, high, high >> 32], [key, key >> 32]
    for _ in range(10):
        first, second = (words[0] & 0xFFFFFFFF) * 0xD2511F53, (words[2] & 0xFFFFFFFF) * 0xCD9E8D57
        words = [(second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return words


def uniforms(key: Register, low: Register, high: Register) -> Register:
    """Four floats for each counter, side by side, as TensorFlow's uncompiled kernel makes them."""
    a, b, c, d = philox(key, low, high)
    first, second = (((even & 0xFFFFFFFF) | (odd << 32)).cast(ULONG) for even, odd in ((a, b), (c, d)))
    order = [lane + half * first.lanes for lane in range(first.lanes) for half in (0, 1)]
    return ((first.shuffled(order, second).bits_as(UINT) & 0x7FFFFF) | 0x3F800000).bits_as(FLOAT) - 1


def _reduced(x: Register, in_two: bool = True) -> tuple[Register, Register, Register]:
    """exp(x) = (1 + excess) * first * second. Two powers of two also reach the results that overflow or vanish."""
    x = clip(x, -104, 89) if in_two else x
    shifted = x.call("fma", 1 / math.log(2), _ROUNDER)
    whole, exponent = shifted - _ROUNDER, shifted.bits_as(INT) - int(np.float32(_ROUNDER).view(INT))
    rest = whole.call("fma", -_LN2_LOW, whole.call("fma", -_LN2_HIGH, x))
    excess = (rest * rest).call("fma", _polynomial(rest, _fitted(_exp_remainder, -0.35, 0.35, 4)), rest)
    half = exponent >> 1 if in_two else exponent
    first, second = (((each + 127) << 23).bits_as(FLOAT) for each in (half, exponent - half))
    return excess, first, second


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.code.constant(coefficients[-1], FLOAT)
    for each in coefficients[-2::-1]:
        total = total.call("fma", x, each)
    return total


@functools.cache
def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return list(series.convert(kind=np.polynomial.Polynomial).coef)


def _exp_remainder(x: float) -> float:
    return sum(x**power / math.factorial(power + 2) for power in range(12))


def _scaled_erfc(shifted: float) -> float:
    x = 2 / (shifted + 0.5) - 2
    return math.erfc(x) * math.exp(x * x) / (shifted + 0.5)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)
