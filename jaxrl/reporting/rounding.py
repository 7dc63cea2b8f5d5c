"""Rounds an estimate to the digits that its interval can support."""

import dataclasses
import math
from decimal import Decimal

from jaxrl.reporting.statistics import Estimate

_DIGITS_OF_A_MARGIN, _DIGITS_WITHOUT_ONE, _DIGITS_OF_FLOAT32 = 2, 4, 7
# The powers of ten at which a number is written out.
_WRITTEN_OUT = range(-3, 7)


@dataclasses.dataclass(frozen=True)
class Rounded:
    """A value and its margin, if it has one, both to the same decimal place."""

    value: Decimal
    margin: Decimal | None = None

    def digits(self) -> tuple[str, str | None, int]:
        """Both as text, and the power of ten that has been taken out of them."""
        largest = max(abs(self.value), self.margin or Decimal(0))
        power = largest.adjusted() if largest and largest.is_finite() else 0
        power = 0 if power in _WRITTEN_OUT else power
        margin = None if self.margin is None else f"{self.margin.scaleb(-power):f}"
        return f"{self.value.scaleb(-power):zf}", margin if self.margin != 0 else "0", power


def rounded(estimate: Estimate) -> Rounded:
    """The margin keeps two digits, and never becomes 0. A value without one keeps four."""
    value = Decimal(estimate.value)
    if not (estimate.margin > 0 and math.isfinite(estimate.margin)):
        margin = Decimal(0) if estimate.margin == 0 else None
        return Rounded(_to_digits(value, _DIGITS_WITHOUT_ONE).normalize(), margin)
    margin = _to_digits(Decimal(estimate.margin), _DIGITS_OF_A_MARGIN)
    place = margin.adjusted() - _DIGITS_OF_A_MARGIN + 1
    if value:
        place = max(place, value.adjusted() - _DIGITS_OF_FLOAT32 + 1)
    unit = Decimal(1).scaleb(place)
    return Rounded(value.quantize(unit), max(margin.quantize(unit), unit))


def _to_digits(number: Decimal, digits: int) -> Decimal:
    return Decimal(f"{number:.{digits - 1}e}") if number else Decimal(0)
