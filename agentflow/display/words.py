"""Names, amounts and spans of time, as people write them."""

from decimal import Decimal
from enum import Enum

from django.utils.formats import get_format, number_format
from django.utils.text import capfirst
from django.utils.translation import gettext as _

_MOST_DIGITS = 40


def label(name: str) -> str:
    return str(capfirst(name.replace("_", " ").strip() or name))


def place(path: str) -> str:
    """A node, after the subgraphs that it is in."""
    return " / ".join(label(name) for name in path.split("/") if name)


def short_id(pk: object) -> str:
    """The end of an id, since those made at about the same time begin alike."""
    return str(pk)[-8:]


def choice(value: object) -> str:
    """One of the values of a `Literal` or an `Enum`."""
    if not isinstance(value, Enum):
        return label(str(value))
    return str(getattr(value, "label", "")) or label(
        value.value if isinstance(value.value, str) else value.name.lower()
    )


def number(value: Decimal | int | float, *, grouped: bool = True, at_least: int = 0) -> str:
    """Never rounded. It has `at_least` so many decimal places."""
    value = _exact(value)
    is_extreme = not value.is_finite() or abs(value.adjusted()) > _MOST_DIGITS
    text = str(value) if is_extreme else f"{value:.{max(at_least, places(value))}f}"
    if grouped and not is_extreme:
        return number_format(text, force_grouping=True)
    return text.replace(".", get_format("DECIMAL_SEPARATOR"))


def places(value: Decimal | int | float) -> int:
    exponent = _exact(value).as_tuple().exponent
    return max(-exponent, 0) if isinstance(exponent, int) else 0


def _exact(value: Decimal | int | float) -> Decimal:
    return Decimal(repr(value) if isinstance(value, float) else value)


def cost(value: Decimal) -> str:
    """With two decimal places, or as many more as it has."""
    whole, _point, fraction = f"{value:f}".partition(".")
    return number(Decimal(f"{whole}.{fraction.rstrip('0'):0<2}"))


def span(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 0.001:
        return _("<1 ms")
    if seconds < 1:
        return _("%d ms") % (seconds * 1000)
    if seconds < 60:
        return _("%s s") % number_format(seconds, 1 if seconds < 10 else 0)
    minutes = int(seconds // 60)
    if minutes < 60:
        return _("%d min") % minutes
    if minutes < 24 * 60:
        return _("%(hours)d h %(minutes)d min") % {"hours": minutes // 60, "minutes": minutes % 60}
    return _("%(days)d d %(hours)d h") % {"days": minutes // (24 * 60), "hours": minutes // 60 % 24}


def period(seconds: float) -> str:
    """In the largest unit that needs no rounding."""
    for unit, text in ((86400, _("%s d")), (3600, _("%s h")), (60, _("%s min"))):
        if seconds % unit == 0:
            return text % number(int(seconds // unit))
    return _("%s s") % number(Decimal(str(seconds)).normalize())


def bound(size: int, per: float | None, *, is_keyed: bool) -> str:
    """What a limit's rate or concurrency allows."""
    if per is None:
        text = _("%(size)s at once for each key") if is_keyed else _("%(size)s at once")
    else:
        text = _("%(size)s in %(period)s for each key") if is_keyed else _("%(size)s in %(period)s")
    return text % {"size": number(size), "period": period(per) if per else ""}
