"""The tensor types that synth_gguf.py can fill with random weights."""

from typing import NamedTuple


class Kind(NamedTuple):
    """A tensor type: its id, the values and bytes in a block, and the offset and size of each f16 factor."""

    id: int
    values: int
    size: int
    factors: tuple[tuple[int, float], ...] = ()


F32, F16, BF16, MXFP4 = Kind(0, 1, 4), Kind(1, 1, 2), Kind(30, 1, 2), Kind(39, 32, 17)
Q4_K = Kind(12, 256, 144, ((0, 1 / 260), (2, 7.5 / 260)))
Q6_K = Kind(14, 256, 210, ((208, 1 / 1370),))
Q5_0, Q8_0 = Kind(6, 32, 22, ((0, 1 / 9),)), Kind(8, 32, 34, ((0, 1 / 74),))
IQ3_XXS, IQ1_M = Kind(18, 256, 98, ((0, 1 / 150),)), Kind(29, 256, 56)
NVFP4 = Kind(40, 64, 36)
SMALL_KINDS = {
    "iq3_xxs": IQ3_XXS,
    "iq2_s": Kind(22, 256, 82, ((0, 1 / 60),)),
    "iq2_xs": Kind(17, 256, 74, ((0, 1 / 60),)),
    "iq2_xxs": Kind(16, 256, 66, ((0, 1 / 60),)),
    "iq1_m": IQ1_M,
    "iq1_s": Kind(19, 256, 50, ((0, 1 / 8),)),
    "tq2_0": Kind(35, 256, 66, ((64, 1 / 1.2),)),
    "tq1_0": Kind(34, 256, 54, ((52, 1 / 0.8),)),
    "q2_0": Kind(42, 64, 18, ((0, 1 / 1.2),)),
    "q1_0": Kind(41, 128, 18, ((0, 1.0),)),
    "nvfp4": NVFP4,
}
EVERY_KIND = [
    Q4_K,
    Q6_K,
    Kind(13, 256, 176, ((0, 1 / 530), (2, 15.5 / 530))),  # Q5_K
    Kind(11, 256, 110, ((108, 1 / 43),)),  # Q3_K
    Kind(10, 256, 84, ((80, 1 / 14), (82, 1.5 / 14))),  # Q2_K
    Kind(23, 256, 136, ((0, 1 / 1250),)),  # IQ4_XS
    Kind(21, 256, 110, ((0, 1 / 150),)),  # IQ3_S
    IQ3_XXS,
    Q8_0,
    Q5_0,
    Kind(7, 32, 24, ((0, 1 / 9), (2, -15.5 / 9))),  # Q5_1
    Kind(2, 32, 18, ((0, 1 / 4.6),)),  # Q4_0
    Kind(3, 32, 20, ((0, 1 / 4.6), (2, -7.5 / 4.6))),  # Q4_1
    Kind(20, 32, 18, ((0, 1 / 68),)),  # IQ4_NL
    MXFP4,
    F16,
    BF16,
    F32,
]
Tensor = tuple[str, tuple[int, ...], Kind]


def scaled(kind: Kind, by: float) -> Kind:
    """The same type, for weights that are so many times as large."""
    return kind._replace(factors=tuple((offset, by * size) for offset, size in kind.factors))
