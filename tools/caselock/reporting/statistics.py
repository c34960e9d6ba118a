"""Confidence intervals and tests, clustered by family. docs/statistics.md has the formulas.

A sample is a sequence of families, each the mean scores (or differences) of its cases. Weights, where
given, have the same shape. SciPy is not used because importing it takes longer than any report.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from statistics import NormalDist
from typing import Literal

from msgspec import Struct

#: Every mean over up to 16 repeats is a whole multiple of one over this, so ties are kept exactly.
_QUANTIZATION_SCALE = 720_720
_MAX_QUANTIZED_STEPS = 20_000
_MAX_EXACT_TERMS = 200

FamilyScores = Sequence[Sequence[float]]
#: The passes and the repeats of each case.
PassCounts = Sequence[tuple[int, int]]
Interval = tuple[float, float]
Conclusion = Literal["better", "worse", "inconclusive"]

ALPHA = 0.05
POWER = 0.8
#: Five families that all move one way do so by chance 1 time in 16, which is more than ALPHA.
MIN_CHANGED_FAMILIES = 6
_MAX_FAMILIES = 1_000_000
_EPSILON = 1e-12
_NORMAL_CRITICAL_VALUE = NormalDist().inv_cdf(1 - ALPHA / 2)


@lru_cache(maxsize=1024)
def compute_t_quantile(probability: float, df: float) -> float:
    """The upper quantile of Student's t, for any real `df` (degrees of freedom) of at least 1."""
    t = NormalDist().inv_cdf(probability)
    if df > 1e5:
        return t + (t**3 + t) / (4 * df)
    log_scale = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
    # The normal quantile lies below the answer and the tail is convex, so Newton's steps never overshoot.
    while True:
        density = math.exp(log_scale - (df + 1) / 2 * math.log1p(t * t / df))
        tail = t * density / df * _evaluate_beta_fraction(df / 2, 0.5, df / (df + t * t))
        step = (tail - (1 - probability)) / density
        t += step
        if step < 1e-9:
            return t


def _evaluate_beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), evaluated from its last term."""
    value = 1.0
    for m in range(200, 0, -1):
        value = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)) / value
        value = 1 - (a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1)) / value
    return 1 / value


def compute_sign_flip_p_value(values: Sequence[float]) -> float:
    """The chance of a sum at least this far from zero if each value's sign were uniformly random."""
    steps = _quantize_values(values)
    if not steps:
        return 1.0
    observed = abs(sum(steps))
    if len(steps) > _MAX_EXACT_TERMS:
        deviation = math.sqrt(sum(step * step for step in steps))
        return min(1.0, 2 * NormalDist().cdf(-(observed - 1) / deviation))
    # One long integer holds the whole distribution: its k-th field counts the subsets that sum to k.
    width = len(steps) + 1
    subsets = 1
    for step in sorted(map(abs, steps)):
        subsets += subsets << step * width
    flipped = (sum(map(abs, steps)) - observed) // 2
    lower_tail = subsets & ((1 << (flipped + 1) * width) - 1)
    # The remainder modulo 2^width - 1 is the sum of the fields.
    return min(1.0, 2 * (lower_tail % ((1 << width) - 1)) / (1 << len(steps)))


def _quantize_values(values: Sequence[float]) -> list[int]:
    """The values that are not zero, as small integers in the same proportions.

    Rounding treats both signs alike, so the test keeps its level where the proportions are only close.
    """
    steps = [step for value in values if (step := round(value * _QUANTIZATION_SCALE))]
    unit: float = math.gcd(*steps)
    if len(steps) <= _MAX_EXACT_TERMS:
        unit = max(unit, sum(map(abs, steps)) / _MAX_QUANTIZED_STEPS)
    return [integer for step in steps if (integer := round(step / unit))]


class SampleSummary(Struct, frozen=True):
    """A mean, with its clustered variance and effective sample sizes."""

    mean: float
    #: Of the mean, with families as the independent units.
    variance: float
    #: The number of equally weighted cases, and of equally large families, that would be as informative.
    effective_cases: float
    effective_families: float
    #: Each family's sum, with the weights scaled to a mean of 1.
    family_sums: list[float]

    @property
    def has_too_few_families(self) -> bool:
        """One family outweighs the rest, so the spread between families cannot be estimated."""
        return self.effective_families < 2 - _EPSILON


class PairedDifference(Struct, frozen=True):
    """The mean of per-case differences, and what may be concluded from it."""

    delta: float
    interval: Interval
    p_value: float
    conclusion: Conclusion


def summarize_sample(families: FamilyScores, weights: FamilyScores | None = None) -> SampleSummary:
    """The clustered summary of at least one case."""
    case_count = sum(map(len, families))
    if weights is None:
        sizes: list[float] = [len(family) for family in families]
        sums, effective_cases = [math.fsum(family) for family in families], float(case_count)
    else:
        largest = max(map(max, weights))
        unit = math.fsum(weight / largest for family in weights for weight in family) / case_count
        scaled = [[weight / largest / unit for weight in family] for family in weights]
        sizes = [math.fsum(family) for family in scaled]
        sums = [_compute_dot_product(*pair) for pair in zip(families, scaled, strict=True)]
        effective_cases = case_count**2 / math.fsum(_compute_dot_product(family, family) for family in scaled)
    mean = math.fsum(sums) / math.fsum(sizes)
    # The jackknife, because a large family pulls the mean toward itself and so hides its own residual.
    shifts = [
        (total - size * mean) / max(case_count - size, _EPSILON)
        for total, size in zip(sums, sizes, strict=True)
    ]
    variance = (len(sums) - 1) / len(sums) * _compute_dot_product(shifts, shifts)
    return SampleSummary(
        mean=mean if abs(mean) >= _EPSILON else 0.0,
        variance=variance if variance >= _EPSILON else 0.0,
        effective_cases=effective_cases,
        effective_families=case_count**2 / _compute_dot_product(sizes, sizes),
        family_sums=sums,
    )


def _compute_dot_product(left: Sequence[float], right: Sequence[float]) -> float:
    return math.fsum([a * b for a, b in zip(left, right, strict=True)])


def _compute_critical_value(effective_families: float, alpha: float = ALPHA) -> float:
    return compute_t_quantile(1 - alpha / 2, effective_families - 1)


def _compute_unobserved_share(sample: SampleSummary) -> float:
    """The share of families that may be unlike all of these: Wilson's bound for none out of so many."""
    z_squared = _NORMAL_CRITICAL_VALUE**2
    return z_squared / (sample.effective_families + z_squared)


def compute_rate_interval(families: FamilyScores, weights: FamilyScores | None = None) -> Interval:
    """A 95% Wilson interval for the mean score, at the sample size that the families justify."""
    if not any(families) or (sample := summarize_sample(families, weights)).has_too_few_families:
        return 0.0, 1.0
    rate, size = sample.mean, sample.effective_families
    if sample.variance:
        # A few families that happen to agree would otherwise count as many independent cases.
        size = max(size, min(rate * (1 - rate) / sample.variance, sample.effective_cases, 2 * size))
    shrinkage = _compute_critical_value(sample.effective_families) ** 2 / size
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return (center - half_width if rate > 0 else 0.0), (center + half_width if rate < 1 else 1.0)


def compute_mean_interval(families: FamilyScores, weights: FamilyScores | None = None) -> Interval | None:
    """A 95% interval for the mean of scores from 0 to 1. None if there are too few families."""
    if (sample := summarize_sample(families, weights)).has_too_few_families:
        return None
    half_width = _compute_critical_value(sample.effective_families) * math.sqrt(sample.variance)
    # A t interval alone is too narrow whenever the rare extreme families are not in the sample.
    mean, share = sample.mean, _compute_unobserved_share(sample)
    below, above = (math.hypot(half_width, share * distance) for distance in (mean, 1 - mean))
    return max(0.0, mean - below), min(1.0, mean + above)


def compute_paired_difference(
    families: FamilyScores, weights: FamilyScores | None = None, alpha: float = ALPHA
) -> PairedDifference:
    """From per-case differences in pass rate, B minus A."""
    return _test_difference(families, weights, alpha, max_change=1.0, max_loss=1.0, max_gain=1.0)


def compute_mean_difference(
    families: FamilyScores, weights: FamilyScores | None, limits: Interval, alpha: float = ALPHA
) -> PairedDifference:
    """From per-case differences in a metric. `limits` are those of an unobserved family's change."""
    # The largest change takes the role of a flip, so that a small but consistent change can be concluded.
    width = limits[1] - limits[0]
    unit = max(abs(delta) for family in families for delta in family) or width
    scaled = [[delta / unit for delta in family] for family in families]
    result = _test_difference(scaled, weights, alpha, width / unit, -limits[0] / unit, limits[1] / unit)
    low, high = (
        math.copysign(width, end) if abs(end) == width / unit else end * unit for end in result.interval
    )
    return PairedDifference(result.delta * unit, (low, high), result.p_value, result.conclusion)


def _test_difference(
    families: FamilyScores,
    weights: FamilyScores | None,
    alpha: float,
    max_change: float,
    max_loss: float,
    max_gain: float,
) -> PairedDifference:
    """A conclusion needs both the interval and the sign-flip test.

    `max_change` bounds the difference. An unobserved family could lose `max_loss` or gain `max_gain`.
    """
    if not any(families):
        return PairedDifference(0.0, (-max_change, max_change), 1.0, "inconclusive")
    sample = summarize_sample(families, weights)
    p_value = compute_sign_flip_p_value(sample.family_sums)
    if sample.has_too_few_families:
        return PairedDifference(sample.mean, (-max_change, max_change), p_value, "inconclusive")
    delta, share = sample.mean, _compute_unobserved_share(sample)
    half_width = _compute_critical_value(sample.effective_families, alpha) * _compute_standard_error(sample)
    low = max(-max_change, delta - max(half_width, share * max_loss))
    high = min(max_change, delta + max(half_width, share * max_gain))
    if abs(delta) <= half_width or p_value > alpha:
        return PairedDifference(delta, (min(low, 0.0), max(high, 0.0)), p_value, "inconclusive")
    if delta > 0:
        return PairedDifference(delta, (delta - half_width, high), p_value, "better")
    return PairedDifference(delta, (low, delta + half_width), p_value, "worse")


def _compute_standard_error(sample: SampleSummary, growth: float = 1) -> float:
    """The standard error with `growth` times the families. Its floor allows for an unobserved flip."""
    floor = 1 / (sample.effective_cases * sample.effective_families * growth**2)
    return math.sqrt(sample.variance / growth + floor)


def estimate_families_needed(families: FamilyScores, weights: FamilyScores | None = None) -> int | None:
    """How many more such families give an 80% chance of a conclusion, if the true difference is the one seen.

    None when there is nothing to extrapolate from: no difference, or a single family.
    """
    if len(families) < 2 or not (sample := summarize_sample(families, weights)).mean:
        return None
    power_quantile = NormalDist().inv_cdf(POWER)
    # The sign-flip test compares the total of the family sums with their norm, not with their variance.
    sums = sample.family_sums
    signal = abs(math.fsum(sums)) / math.sqrt(_compute_dot_product(sums, sums))

    def is_sufficient(extra_count: int) -> bool:
        growth = 1 + extra_count / len(families)
        if sample.effective_families * growth < 2:
            return False
        critical = _compute_critical_value(sample.effective_families * growth)
        min_difference = (critical + power_quantile) * _compute_standard_error(sample, growth)
        return abs(sample.mean) >= min_difference and signal**2 * growth >= MIN_CHANGED_FAMILIES

    extra_count = bisect_left(range(_MAX_FAMILIES), True, lo=1, key=is_sufficient)
    return extra_count if extra_count < _MAX_FAMILIES else None


def list_binomials(n: int, max_k: int) -> list[int]:
    """`math.comb(n, k)` for each k up to `max_k`. Deriving each from the last avoids cubic time."""
    return list(accumulate(range(max_k), lambda binomial, k: binomial * (n - k) // (k + 1), initial=1))


def compute_pass_hat_k(cases: PassCounts, weights: Sequence[float] | None = None) -> dict[str, float]:
    """By k, the chance that all of k trials of a case pass."""
    weight_by_counts: defaultdict[tuple[int, int], float] = defaultdict(float)
    for case, weight in zip(cases, weights or [1] * len(cases), strict=True):
        weight_by_counts[case] += weight
    probabilities, total_weights = {}, list(weight_by_counts.values())
    max_k = min((repeats for _, repeats in weight_by_counts), default=0)
    binomials = {count: list_binomials(count, max_k) for count in set(chain.from_iterable(weight_by_counts))}
    for k in range(1, max_k + 1):
        all_pass = [binomials[passes][k] / binomials[repeats][k] for passes, repeats in weight_by_counts]
        probabilities[str(k)] = _compute_dot_product(all_pass, total_weights) / math.fsum(total_weights)
    return probabilities


def compute_pass_at_k(cases: PassCounts, weights: Sequence[float] | None = None) -> dict[str, float]:
    """By k, the chance that at least one of k trials of a case passes."""
    failure_counts = {case: (case[1] - case[0], case[1]) for case in set(cases)}
    all_fail = compute_pass_hat_k(list(map(failure_counts.__getitem__, cases)), weights)
    return {k: 1 - probability for k, probability in all_fail.items()}
