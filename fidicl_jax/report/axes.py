"""Round ticks, and where a value falls between them."""

from collections.abc import Iterable, Sequence
from math import ceil, floor, log10

from fidicl_jax.report.intervals import Estimate


class Scale:
    """A chart's axis. `x` and `y` give a value's position along it, as a CSS percentage."""

    def __init__(self, ticks: Sequence[float], is_log: bool = False) -> None:
        self.ticks, self.is_log = ticks, is_log

    @staticmethod
    def holding(values: Sequence[float], whole: bool = False, may_be_log: bool = False) -> "Scale":
        """Returns a scale of about five round ticks that spans `values`."""
        least, most = min(values), max(values)
        # On a plain scale, one run that diverged would flatten all the others.
        if may_be_log and 0 < 20 * least < most:
            low, high = floor(log10(least)), ceil(log10(most))
            stride = ceil((high - low) / 6)
            return Scale([10.0**power for power in range(low, high + stride, stride)], is_log=True)
        rough = max((most - least) / 5, abs(most) / 1000, 1 if whole else 0.001)
        step = next(s for n in (1, 2, 5, 10) if (s := n * 10.0 ** floor(log10(rough))) >= rough)
        low = floor(least / step)
        return Scale([step * n for n in range(low, max(ceil(most / step), low + 1) + 1)])

    def x(self, value: float) -> str:
        return f"{self._share(value):.2%}"

    def y(self, value: float) -> str:
        return f"{1 - self._share(value):.2%}"

    def _share(self, value: float) -> float:
        low, value, high = map(
            log10 if self.is_log else float, (self.ticks[0], value, self.ticks[-1])
        )
        return (value - low) / (high - low)


class PercentScale(Scale):
    """A scale of whole percents that spans the estimates' intervals, and `more` values."""

    def __init__(self, estimates: Iterable[Estimate | None], more: Iterable[float] = ()) -> None:
        values = [*more, *(end for e in estimates if e for end in (e.low, e.high))]
        least, most = min(values), max(values)
        step = next(step for step in (1, 2, 5, 10, 20, 25, 50) if most - least <= 4 * step)
        low = min(floor(least / step) * step, 100 - step)
        super().__init__(range(low, max(ceil(most / step) * step, low + step) + 1, step))
