"""`http://`, `https://` and `ftp://` paths for `PathManager`."""

import hashlib
import os
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit

from iopath.common.file_io import HTTPURLHandler, file_lock, get_cache_dir
from tqdm import tqdm

from .errors import InputError
from .progress import report_progress
from .urls import REDACTED, is_redacted, redact_urls

_CHUNK = 2**16


class URLHandler(HTTPURLHandler):
    """Downloads each URL once, into its own folder of iopath's cache.

    iopath's download ignores the host in its cache, cannot send a password, and puts the query in
    its messages and file names.
    """

    def _get_local_path(
        self, path: str, force: bool = False, cache_dir: str | None = None, **kwargs: Any
    ) -> str:
        if is_redacted(path):
            raise InputError(
                f"Cannot fetch {path}: a saved config has {REDACTED} in place of a URL's password "
                "or signature. Give the whole URL again."
            )
        own_folder = hashlib.sha256(path.encode()).hexdigest()[:16]
        folder = cache_dir or os.path.join(get_cache_dir(), own_folder)
        name = redact_urls(path).rpartition("/")[2][:240] or "index"
        cached = os.path.join(folder, os.path.dirname(urlsplit(path).path.lstrip("/")), name)
        with file_lock(cached):
            if not os.path.isfile(cached):
                _download(path, cached)
        return cached


def _download(url: str, path: str) -> None:
    partial = f"{path}.tmp"
    try:
        with open(partial, "wb") as file, _open_url(url) as response:
            size = int(response.headers.get("Content-Length", 0))
            with tqdm(desc=os.path.basename(path), total=size, unit="B", unit_scale=True) as bar:
                while chunk := response.read(_CHUNK):
                    bar.update(file.write(chunk))
                    report_progress()
            if file.tell() < max(size, 1):
                raise OSError(f"the download ended after {file.tell()} bytes")
        os.replace(partial, path)
    except HTTPException as error:
        raise OSError(redact_urls(str(error))) from None
    finally:
        if os.path.exists(partial):
            os.unlink(partial)


def _open_url(url: str) -> Any:
    """urllib takes a user and a password from the URL only for FTP."""
    parts = urlsplit(url)
    if parts.username is None or parts.scheme == "ftp":
        return urllib.request.urlopen(url)
    user, password = unquote(parts.username), unquote(parts.password or "")
    host = parts.netloc.rpartition("@")[2]
    passwords = urllib.request.HTTPPasswordMgrWithPriorAuth()
    passwords.add_password(None, f"{parts.scheme}://{host}/", user, password, is_authenticated=True)
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    return opener.open(parts._replace(netloc=host).geturl())
