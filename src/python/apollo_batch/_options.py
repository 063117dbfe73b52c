"""Turns an executor's options into step keys."""

import datetime
import json
import numbers
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any

Packages = str | os.PathLike[str] | Sequence[str]

_NAMES = "cpus mem gpus resources class on estimate timeout retries max_parallel env".split()  # noqa: SIM905
_ADVICE = {
    "max_workers": "`max_parallel` limits the calls of each function",
    "initializer": "a worker keeps its modules between calls, so set up at import, or in a cached function",
}


def _plain(thing: Any) -> object:
    """JSON's form of a path, or of a number of NumPy's."""
    if isinstance(thing, os.PathLike):
        return os.fspath(thing)
    if isinstance(thing, numbers.Real):
        return operator.index(thing) if isinstance(thing, numbers.Integral) else float(thing)
    raise ValueError(f"an option cannot be of type {type(thing).__name__}")


def _value(name: str, value: Any) -> Any:
    if name not in _NAMES:
        raise ValueError(f"there is no option `{name}`; {_ADVICE.get(name) or 'choose from: ' + ', '.join(_NAMES)}")
    value = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if name not in ("timeout", "estimate", "mem") or not isinstance(value, numbers.Real):
        return value
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"`{name}` must be more than zero, and finite")
    return f"{round(float(value))}B" if name == "mem" else f"{max(round(float(value) * 1000), 1)}ms"


def merged(keys: str, options: dict[str, Any]) -> str:
    """Step keys as JSON, with the options on top. Variables add to those that there are."""
    earlier = json.loads(keys)
    given = {name.rstrip("_"): value for name, value in options.items() if value is not None}
    given = {name: _value(name, value) for name, value in given.items()}
    if isinstance(given.get("env"), dict):
        given["env"] = {**earlier.get("env", {}), **given["env"]}
    return json.dumps({**earlier, **given}, sort_keys=True, default=_plain)


def software_keys(
    python: Packages | None, conda: Packages | None, image: str | None
) -> tuple[str | None, dict[str, str | list[str]]]:
    """The interpreter, if `python` names one, and the step keys for the rest."""
    given = {name: it for name, it in [("python", python), ("conda", conda), ("image", image)] if it is not None}
    keys = {name: os.fspath(it) if isinstance(it, str | os.PathLike) else list(it) for name, it in given.items()}
    if isinstance(packages := keys.get("conda"), list):
        packages.append("python={}.{}".format(*sys.version_info))
    interpreter = keys.get("python")
    if isinstance(interpreter, str) and not interpreter.endswith((".txt", ".in", ".toml")):
        return interpreter, {name: it for name, it in keys.items() if name != "python"}
    return None, keys
