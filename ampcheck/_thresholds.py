"""The thresholds between verdicts, each with its reason.

For each, tests/judge/test_thresholds.py has a pair of kernels that it separates. A *rounding* is
the working format's largest relative rounding error. A pair of numbers is for the whole tensor,
and for a part of it: a slice, a row or a tile.
"""

# Harm

# A relative error of this size changes a model. It is never a mere `warn`, and a check that would
# let it through is blind.
GROSS_ERROR = 0.05
# The same for a reference's own gradient, which kinks alone can put several percent off.
GROSS_GRADIENT = 0.25
# The same for a few neighbouring elements, among which large errors are more common.
GROSS_LOCALLY = 0.5
# A gradient with this few elements may lie wholly where a rounded output saturates.
TINY_GRADIENT = 2
# Fewer elements have no average to speak of.
MIN_ELEMENTS = 16

# Pooled errors, for `pass` and for `warn`

# The L2 error, as a multiple of a twin's. Sound kernels differ this much in their order of steps.
PASS_NOISE, WARN_NOISE = (1.1, 1.2), (1.8, 2.5)
# Where chance sets the limit, it has a smaller margin on top.
WARN_NOISE_WITH_LUCK = (1.3, 1.6)
# Standard deviations of chance in that error. A tensor has thousands of parts, and all must pass.
PASS_LUCK, WARN_LUCK = 6.0, 4.5
# The largest error, as a multiple of a twin's. One wrong element hardly moves an L2 error.
PASS_PEAK, WARN_PEAK = 2.0, 3.0
# The systematic error, in roundings. Rounding to nearest has none, and truncation has about one.
PASS_GAIN, WARN_GAIN = (1 / 8, 1 / 4), (2.0, 2.5)
# Standard errors of chance in the gain.
PASS_GAIN_LUCK, WARN_GAIN_LUCK = (6.0, 8.0), (6.0, 6.0)

# fp32 inside a sound kernel

# Kernels reorder and fuse a formula's steps, so its bound and its twin have this many bits fewer.
SPARE_BITS = 2
# PyTorch's own sums are far more exact than one accumulator, so its twin's errors count this many
# times after a sum or a long chain of steps.
AFTER_A_SUM = 32.0
# After a few elementwise steps, they count as often as `SPARE_BITS` says. This is "a few".
FEW_STEPS = 16
# A twin may be exact by luck. Every element may still be off by this share of a typical one,
FP32_FLOOR = 2.0**-20
# and all of them in one direction by this share, as from a constant or a library function.
FP32_GAIN = 2.0**-19
# A result cancels if its terms are this many times its size. It is then as exact as they are.
CANCELS = 64.0

# A kernel that is noisier than its PyTorch reference

# It is a `warn` up to this many times the reference's own error: one or two more roundings inside.
NOISIER = 2.0
# A chunked algorithm rounds the operands of several products in a row, where the reference has one.
# It is a `warn` up to this many times the error of rounding those of the reference.
ROUNDED_OPERANDS = 5.0
# A loop that has added up this many products is a sum of products. An optimizer's step adds two.
LOOPED_TERMS = 4

# Inputs that ampcheck made extreme, on which sound algorithms differ widely

# The twin's errors count this many times, as do a kernel's own on the example of a search,
EXTREME_FACTOR = 3.0
# and an element may be off by a rounding of the whole, or by this share of an output or gradient.
EXTREME_OUTPUT, EXTREME_GRADIENT = 2.0**-14, 0.02

# Logic, which is judged on a run without roundings

# An element may differ by this share of itself and of a typical one, as from a 7-digit constant.
LOGIC = 2.0**-19
# It may also differ by this many times what fp32, or the last digit of a stored number, moves it.
LOGIC_DOUBT = 4.0

# Other right answers

# Two scores, or a value and a kink, are nearly tied within this many times a twin's error.
NEAR_TIE = 4.0
# The same as a share of a computed score, for another order of fp32 steps.
NEAR_TIE_IN_FP32 = 2.0**-16
# How many roundings of its row an answer may be off, where it follows from another choice.
ALTERNATIVE_ROUNDINGS = 8.0
# In fp32 a rounding counts as this much there, since such an answer may come from a long sum.
LEAST_ROUNDING = 2.0**-17

# Conventions, which are a `warn`

# Another algorithm may get a 0 as a difference of ordinary terms. As shares of a typical element,
# this counts as near 0, and this is the trace that fp32 may leave there.
NEAR_ZERO, TRACE = 2.0**-4, 2.0**-13
# Where a formula's bound is infinite, an element may be this many times as far off as a twin's.
UNBOUNDED = 4.0
# Quantizers keep a scale above a constant. An amax of 1e-4 over fp4's largest value is below this.
HIGHEST_SCALE_FLOOR = 2.0**-15
