"""The private functions of Ray that we replace. A Ray in which that would not work is refused."""

from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from headlong.core.errors import HeadlongError

TESTED_RAY = "2.61"


def patchable(function: str, caller: str, purpose: str) -> Any:
    """The function of this dotted name, if `caller` still calls it. Else a patch does nothing."""
    try:
        if function.rpartition(".")[2] in resolve_name(caller).__code__.co_names:
            return resolve_name(function)
    except (ImportError, AttributeError):
        pass
    raise unsafe_ray(purpose)


def unsafe_ray(purpose: str) -> HeadlongError:
    return HeadlongError(
        f"Headlong cannot {purpose} in Ray {version('ray')}. Install Ray {TESTED_RAY}."
    )
