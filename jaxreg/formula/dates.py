"""Dates and times in text: recognizing them, and converting them without guessing a format."""

import re
from typing import Any

import pandas as pd

_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_YEAR = r"[12]\d{3}"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_ORDINAL = rf"{_DAY}(?:st|nd|rd|th)?"
_TIME = r"(?:(?:T|,? )\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m)? ?(?:Z|UTC|GMT|[-+][\d:]{2,5})?)?"
_UNAMBIGUOUS = (
    rf"{_WEEKDAY}(?:{_YEAR}([-/.])(?:{_MONTH}|{_MONTH_NAME})\1{_DAY}"
    rf"|{_ORDINAL}[-/ ]?{_MONTH_NAME}[-/ ]?{_YEAR}"
    rf"|{_MONTH_NAME}[- ]{_ORDINAL}(?:-|,? ){_YEAR}){_TIME}"
    rf"|{_YEAR}[-/]{_MONTH}|{_MONTH_NAME}[- ]{_YEAR}|{_YEAR}[- ]{_MONTH_NAME}|{_MONTH}/{_YEAR}"
)
# The order of the fields, or the century, is unknown. Padding tells 01.02.10 from version 1.2.10.
_AMBIGUOUS = (
    rf"(?:(?:{_DAY}/{_MONTH}|{_MONTH}/{_DAY})/(?:{_YEAR}|\d\d)"
    rf"|(?:{_DAY}[-.] ?{_MONTH}|{_MONTH}[-.]{_DAY})[-.] ?{_YEAR}"
    rf"|(?=\d\d[-.]\d\d)(?:{_DAY}[-.]{_MONTH}|{_MONTH}[-.]{_DAY})[-.]\d\d"
    rf"|{_DAY}[-/ ]?{_MONTH_NAME}[-/ ]?\d\d){_TIME}"
    rf"|{_DAY}\. ?{_MONTH_NAME} {_YEAR}|{_MONTH_NAME}-\d\d|\d\d?-{_MONTH_NAME}"
)
_COMPACT = rf"{_YEAR}(?:\d{{4}})?"


def is_date_text(value: Any) -> bool:
    """Return whether `value` spells a date or a month. A season, such as 2011-12, does not."""
    text = str(value).strip()
    if re.fullmatch(rf"{_YEAR}[-/]\d\d", text) and int(text[5:]) == int(text[2:4]) + 1:
        return False
    return bool(re.fullmatch(f"{_UNAMBIGUOUS}|{_AMBIGUOUS}", text, re.IGNORECASE))


def is_unambiguous_date_text(value: Any) -> bool:
    """Return whether `value` spells a date or a month that can be read in only one way."""
    return bool(re.fullmatch(_UNAMBIGUOUS, str(value).strip(), re.IGNORECASE))


def convert_to_timestamp(value: Any, timezone: str | None) -> pd.Timestamp:
    """Return `value` as a naive timestamp: in UTC if there is a `timezone`, else in local time.

    A value without a UTC offset is in `timezone`.

    Raises:
        ValueError: `value` is not a date, or is ambiguous.
    """
    if isinstance(value, pd.Period):
        value = value.start_time
    elif not hasattr(value, "year"):
        value = str(value).strip()
        if not (is_unambiguous_date_text(value) or re.fullmatch(_COMPACT, value)):
            raise ValueError(f"{value!r} is not an unambiguous date")
    timestamp = pd.Timestamp(value)
    if timezone is None:
        return timestamp.tz_localize(None)
    return (timestamp if timestamp.tz else timestamp.tz_localize(timezone)).tz_convert(None)


def convert_to_timedelta(value: Any) -> pd.Timedelta:
    """Return a duration, or a time of day as the duration since midnight."""
    if hasattr(value, "total_seconds"):
        return pd.Timedelta(value)
    text = str(value).strip()
    if re.fullmatch(r"[-+]?[\d.]+", text):
        raise ValueError(f"{text!r} has no unit")
    return pd.Timedelta(f"{text}:00" if text.count(":") == 1 else text)
