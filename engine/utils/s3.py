"""`s3://` paths for `PathManager`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from iopath.common.file_io import PathHandler

from .errors import InputError, import_extra


@contextmanager
def _as_input_error(path: str) -> Iterator[None]:
    import_extra("boto3", "s3")
    from botocore.exceptions import BotoCoreError

    try:
        yield
    except (OSError, BotoCoreError) as error:
        raise InputError(f"Cannot reach {path}: {error}. Check the bucket and the keys.") from error


class S3Handler(PathHandler):
    """Wraps iopath's S3 handler, created on first use, and adds move and folder listing."""

    @cached_property
    def _s3(self) -> Any:
        import_extra("boto3", "s3")
        from iopath.common.s3 import S3PathHandler

        return S3PathHandler(profile=None)  # its default profile exists only inside Meta

    def _get_supported_prefixes(self) -> list[str]:
        return ["s3://"]

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> Any:
        return self._s3._open(path, mode, **kwargs)

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        if not self._isfile(path):
            raise FileNotFoundError(2, "No such object", path)
        # iopath's cache ignores the bucket and compares timestamps, so it can return a stale file.
        cached = self._s3._local_cache_path(path)
        if os.path.exists(cached):
            os.unlink(cached)
        return self._s3._get_local_path(path)

    def _copy_from_local(
        self, local_path: str, dst_path: str, overwrite: bool = False, **kwargs: Any
    ) -> bool:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError

        try:
            return self._s3._copy_from_local(local_path, dst_path, overwrite)
        except (Boto3Error, BotoCoreError) as error:
            raise OSError(str(error)) from error

    def _copy(self, src_path: str, dst_path: str, overwrite: bool = False, **kwargs: Any) -> bool:
        return self._s3._copy(src_path, dst_path, overwrite)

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
        with _as_input_error(path):
            return self._s3._isfile(path)

    def _isdir(self, path: str, **kwargs: Any) -> bool:
        return bool(self._ls(path))

    def _ls(self, path: str, **kwargs: Any) -> list[str]:
        folder = path.rstrip("/") + "/"
        prefix = folder.split("/", 3)[3]
        with _as_input_error(path):
            names = [key.removeprefix(prefix).rstrip("/") for key in self._s3._ls(folder)]
        return [name for name in names if name]

    def _mkdirs(self, path: str, **kwargs: Any) -> None:
        """Do nothing, because S3 has no folders."""

    def _rm(self, path: str, **kwargs: Any) -> None:
        self._s3._rm(path)
