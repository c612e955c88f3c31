"""`s3://` paths for `PathManager`."""

import errno
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from iopath.common.file_io import PathHandler, get_cache_dir

from .errors import InputError, OutageError, import_extra

RETRY_PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 15, 15)  # in seconds


class _RefusedError(InputError, OSError):
    """The bucket does not exist, or the keys give no access to it."""


@functools.lru_cache(maxsize=1)
def _client(pid: int) -> Any:
    """Return the client of one process. A forked worker cannot share its parent's connections."""
    import boto3
    from botocore.config import Config

    # boto3's own retries draw their pauses from `random`. In a background thread, that would change
    # the run's random numbers. They also draw on a quota that an outage uses up.
    config = Config(retries={"mode": "standard", "total_max_attempts": 1}, connect_timeout=10)
    client = boto3.Session().client("s3", config=config)
    client.meta.events.register("needs-retry.s3", _pause_before_retry)
    return client


def _pause_before_retry(attempts: int, response: Any, caught_exception: Any, **_: Any) -> Any:
    if attempts <= len(RETRY_PAUSES) and _is_temporary(caught_exception, response and response[1]):
        return RETRY_PAUSES[attempts - 1]
    return None


def _is_temporary(error: BaseException | None, answer: dict[str, Any] | None) -> bool:
    from boto3.exceptions import RetriesExceededError
    from botocore.exceptions import ConnectionError, HTTPClientError

    if not answer:
        return isinstance(error, ConnectionError | HTTPClientError | RetriesExceededError)
    status, code = answer["ResponseMetadata"]["HTTPStatusCode"], answer.get("Error", {}).get("Code")
    return status >= 500 or status in (408, 429) or code == "RequestTimeout"


@contextmanager
def _request(path: str) -> Iterator[Any]:
    """Yield the client. Only S3's answer "not found" becomes a `FileNotFoundError`."""
    import_extra("boto3", "s3")
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from s3transfer.exceptions import RetriesExceededError

    try:
        yield _client(os.getpid())
    except Exception as raised:
        # iopath and boto3's transfers wrap the error that has the server's answer.
        error = raised.__context__ if isinstance(raised, OSError | Boto3Error) else None
        error = error if isinstance(error, ClientError) else raised
        if not isinstance(error, ClientError | BotoCoreError | Boto3Error | RetriesExceededError):
            raise
        answer = error.response if isinstance(error, ClientError) else None
        if answer and answer["Error"].get("Code") in ("404", "NoSuchKey"):
            raise FileNotFoundError(errno.ENOENT, "No such object", path) from error
        if _is_temporary(error, answer) or isinstance(error, RetriesExceededError):
            raise OutageError(f"Cannot reach {path}: {error}. Try again later.") from error
        raise _RefusedError(
            f"Cannot reach {path}: {error}. Check the bucket and the keys."
        ) from error


def _bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return bucket, key


def _iopath_handler(client: Any) -> Any:
    from iopath.common.s3 import S3PathHandler

    # The last logs are uploaded at exit, when Python no longer runs thread pools.
    options = {"use_threads": threading.main_thread().is_alive()}
    handler = S3PathHandler(transfer_config_kwargs=options)
    handler.client = client
    return handler


class S3Handler(PathHandler):
    """An iopath handler for S3 that retries through a brief outage, and can move folders.

    It calls boto3 itself wherever iopath's handler would turn an error into False.
    """

    def _get_supported_prefixes(self) -> list[str]:
        return ["s3://"]

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> Any:
        with _request(path) as client:
            return _iopath_handler(client)._open(path, mode, **kwargs)

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        """Download the file every time, because a run replaces files such as `model_final.pth`."""
        local_path = os.path.join(get_cache_dir(), "s3_cache", path.removeprefix("s3://"))
        os.makedirs(os.path.dirname(local_path), exist_ok=True)
        with _request(path) as client:
            client.download_file(*_bucket_and_key(path), local_path)
        return local_path

    def _copy_from_local(
        self, local_path: str, dst_path: str, overwrite: bool = False, **kwargs: Any
    ) -> bool:
        if not overwrite and self._isfile(dst_path):
            return False
        with _request(dst_path) as client:
            config = _iopath_handler(client).transfer_config
            client.upload_file(local_path, *_bucket_and_key(dst_path), Config=config)
        return True

    def _copy(self, src_path: str, dst_path: str, overwrite: bool = False, **kwargs: Any) -> bool:
        if not overwrite and self._isfile(dst_path):
            return False
        bucket, key = _bucket_and_key(src_path)
        with _request(src_path) as client:
            client.copy({"Bucket": bucket, "Key": key}, *_bucket_and_key(dst_path))
        return True

    def _mv(self, src_path: str, dst_path: str, **kwargs: Any) -> bool:
        if self._isdir(src_path):
            names = self._ls(src_path)
            return all(self._mv(f"{src_path}/{name}", f"{dst_path}/{name}") for name in names)
        copied = self._copy(src_path, dst_path)
        if copied:
            self._rm(src_path)
        return copied

    def _exists(self, path: str, **kwargs: Any) -> bool:
        return self._isfile(path) or self._isdir(path)

    def _isfile(self, path: str, **kwargs: Any) -> bool:
        bucket, key = _bucket_and_key(path)
        if not key or key.endswith("/"):
            return False
        try:
            with _request(path) as client:
                client.head_object(Bucket=bucket, Key=key)
        except FileNotFoundError:
            return False
        return True

    def _isdir(self, path: str, **kwargs: Any) -> bool:
        return bool(self._ls(path))

    def _ls(self, path: str, **kwargs: Any) -> list[str]:
        folder = path.rstrip("/") + "/"
        with _request(path) as client:
            keys = _iopath_handler(client)._ls(folder)
        names = [key.removeprefix(_bucket_and_key(folder)[1]).rstrip("/") for key in keys]
        return [name for name in names if name]

    def _mkdirs(self, path: str, **kwargs: Any) -> None:
        """Do nothing, because S3 has no folders."""

    def _rm(self, path: str, **kwargs: Any) -> None:
        with _request(path) as client:
            _iopath_handler(client)._rm(path)
