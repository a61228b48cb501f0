"""A place in an object store. Its key is never a pattern, and only the store's own answer means "nothing there".

fsspec's `rm` and `get` expand wildcards, its `isdir` and `exists` swallow errors, and `UPath` reads `::` and `#` as
syntax. So only the calls in this file reach a store.
"""

import contextlib
import dataclasses
import io
import os
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import IO, Any, Self, cast

import fsspec

Facts = dict[str, Any]  # as fsspec lists them: "type", "size" and what else the store knows


@dataclasses.dataclass(frozen=True, order=True)
class ObjectPath:
    """It has the methods of `Path` that tfpar needs, and never answers from an earlier listing."""

    scheme: str
    key: str  # with the bucket, and without a slash at its end
    storage_options: Mapping[str, object] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> Self:
        return self.at(f"{self.key}/{name}")

    def at(self, key: str) -> Self:
        return dataclasses.replace(self, key=key)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.at(self.key.rpartition("/")[0] or self.key)

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(PurePosixPath(self.name).stem + suffix)

    def resolve(self) -> Self:
        return self

    absolute = resolve

    def facts(self) -> Facts | None:
        with contextlib.suppress(FileNotFoundError), self._client() as client:
            return dict(client.info(self.key))
        return None

    def exists(self) -> bool:
        return self.facts() is not None

    def is_file(self) -> bool:
        return (self.facts() or {}).get("type") == "file"

    def is_dir(self) -> bool:
        return bool(self.entries())

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self.entries())

    def entries(self) -> dict[str, Facts]:
        """What lies directly below, by name."""
        try:
            with self._client() as client:
                listed = {each["name"]: each for each in client.ls(self.key, detail=True)}
        except FileNotFoundError:  # the client says so of an empty listing, and of one that failed with 404
            listed = self.objects()
        below = {key[len(self.key) + 1 :]: each for key, each in listed.items() if key.startswith(f"{self.key}/")}
        return {name.partition("/")[0]: each for name, each in below.items() if name}

    def objects(self) -> dict[str, Facts]:
        """What lies below at any depth, by key."""
        bucket, _, prefix = f"{self.key}/".partition("/")
        try:
            with self._client() as client:
                return dict(client.find(bucket, prefix=prefix, detail=True))
        except FileNotFoundError as error:
            raise OSError(f"{self} cannot be listed ({error}). Check that the bucket exists.") from error

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), self._client() as client:
            client.rm_file(self.key)

    def download(self, file: os.PathLike[str]) -> None:
        with self._client() as client:
            client.get_file(self.key, os.fspath(file))

    def read_bytes(self) -> bytes:
        with self._client() as client:
            return bytes(client.cat_file(self.key))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, data: bytes) -> None:
        with self.uploading() as file:
            file.write(data)

    def open_to_read(self, ahead: bool) -> io.BufferedIOBase:
        """With `ahead`, the client fetches up to 50 MB more than is asked for."""
        with self._client() as client:
            return cast(io.BufferedIOBase, client.open(self.key, "rb", **({} if ahead else {"cache_type": "none"})))

    @contextlib.contextmanager
    def uploading(self) -> Iterator[IO[bytes]]:
        """An object exists only once its upload is complete."""
        with self._client() as client:
            file = client.open(self.key, "wb")

        def write(data: bytes) -> int:
            with self.reaching():
                return int(file.write(data))

        try:
            yield cast(IO[bytes], types.SimpleNamespace(write=write))
            with self.reaching():
                file.close()
        except BaseException:
            file.closed = True  # or it would complete the upload as it is collected
            with contextlib.suppress(Exception):  # the first error is the one to show
                file.discard()
            raise

    def open_uploads(self) -> list[tuple[Self, str]]:
        """The unfinished uploads whose keys begin with this one, each with its id. Only S3 keeps their data.

        Listing and aborting them take permissions of their own, which a job need not have.
        """
        if self.scheme != "s3":
            return []
        bucket, _, prefix = self.key.partition("/")
        with contextlib.suppress(OSError), self._client() as client:
            uploads = client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", [])
            return [(self.at(f"{bucket}/{each['Key']}"), each["UploadId"]) for each in uploads]
        return []

    def abort(self, upload: str) -> None:
        bucket, _, key = self.key.partition("/")
        with contextlib.suppress(OSError), self._client() as client:
            client.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Turns the many errors of the store's client into OSError."""
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"{self} cannot be reached ({error}). Check the credentials and the endpoint.") from error

    @contextlib.contextmanager
    def _client(self) -> Iterator[fsspec.AbstractFileSystem]:
        options = {**self.storage_options, "use_listings_cache": False, "version_aware": False}
        with self.reaching():
            yield fsspec.filesystem(self.scheme, **options)
