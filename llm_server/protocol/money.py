"""Money, as whole trillionths of the site's currency.

A price for a million tokens has at most six decimals, so a token's cost is a whole number and no sum is ever rounded.
"""

from decimal import Decimal

UNIT = 10**12
DECIMALS = 6  # of a price or a budget
_MILLION = 10**6


class Amount(Decimal):
    """It prints in plain digits, however small it is."""

    def __str__(self) -> str:
        return format(self, "f")


def per_token(price: float) -> int:
    return round(price * _MILLION)


def from_setting(amount: float) -> int:
    return round(amount * _MILLION) * _MILLION


def exact(cost: int) -> Amount:
    units, rest = divmod(cost, UNIT)
    return Amount(f"{units}.{rest:012}".rstrip("0"))


def as_number(cost: float) -> float:
    """For JSON. It is the nearest float, which has the same digits if there are up to 15."""
    return cost / UNIT
