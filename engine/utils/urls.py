"""Removes the passwords and signatures of URLs from what is shown or saved."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

REDACTED = "REDACTED"

# Database URLs may have an unescaped `/` or `@` in the password. Digits and a slash are a port.
_PASSWORD = re.compile(r'(://[^\s"/:\[]*:)(?!\d+[/?#,\'])(?:(?!://)[^\s"@])+(?:@[^\s"/?@]*)*(?=@)')
_TOKEN_AS_USER = re.compile(r'(https?://)[^\s"/:?@]+(?=:?@[^\s"/:@]*(?::\d+)?(?:[\s"\'/?]|$))')
# It needs no scheme, because the errors of HTTP libraries quote only the path and the query.
_QUERY = re.compile(r"""(?<=\?)[^\s"<>?]*[^\s"<>?'.,:;)\]}]""")
_SECRET_NAME = re.compile(
    r"(?i)(sig|sign|pass|.*(signature|token|secret|password|passwd|pwd|credential|key|auth"
    r"|authorization|hmac|jwt))_*"
)
# What S3, Google Cloud, CloudFront and Azure add to a signature. A fresh one changes these too.
_SIGNING_NAME = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|expires|policy|key-pair-id|.*access(key)?id|s[eiprstv]|spr|sk[a-z]+"
)


def redact_urls(value: Any) -> Any:
    """Return `value` with `REDACTED` in place of each URL's password and secret parameters.

    `value` is text, or nested mappings, lists and tuples of it. Mappings become plain dicts.
    """
    if type(value) is str and "://" not in value and "?" not in value:  # as most lines of a log
        return value
    if isinstance(value, Mapping):
        return {redact_urls(key): redact_urls(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redact_urls, value))
    if not isinstance(value, str):
        return value
    for pattern in (_PASSWORD, _TOKEN_AS_USER):
        value = pattern.sub(rf"\1{REDACTED}", value)
    return _QUERY.sub(_redact_query, value)


def is_redacted(text: str) -> bool:
    """Return whether `text` has a URL from which `redact_urls` has removed something."""
    return bool(re.search(rf"[:/]{REDACTED}:?@|[?&]{REDACTED}\b", text))


def _redact_query(query: re.Match[str]) -> str:
    parameters = query[0].split("&")
    public = [each for each in parameters if not _is_secret(each)]
    if public == parameters:
        return query[0]
    kept = [each for each in public if not _SIGNING_NAME.fullmatch(each.partition("=")[0])]
    return "&".join([*kept, REDACTED])


def _is_secret(parameter: str) -> bool:
    name, _, value = unquote(parameter).partition("=")
    return bool(value) and (bool(_SECRET_NAME.fullmatch(name)) or redact_urls(value) != value)
