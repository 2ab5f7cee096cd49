"""The file that holds an exported kernel. docs/shipping.md describes its format.

Every later release must read what this one writes. The manifest is made of the models of `Built`, so a field there
may be added with a default, under a new `VERSION`, but never renamed or dropped without a migration in `_unpack`.
A test holds the models to the version's list in tests/runtime/released/.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, NonNegativeInt

from tilelang_core.errors import Span, TargetError, TileLangError
from tilelang_core.plugin import targets
from tilelang_core.plugin.backend import Target
from tilelang_core.plugin.chip import Model
from tilelang_core.plugin.hooks import ENTRY_POINT_GROUP
from tilelang_core.runtime.files import write_whole
from tilelang_core.runtime.self_check import verdicts
from tilelang_core.runtime.variant import Built

VERSION = 2
_MARK = b"TILELANG"
_HEADER = struct.Struct("<8sI32s")  # mark, version, checksum of the rest of the file


class BundleError(TileLangError):
    """A file is no exported kernel, is damaged, or comes from a later release."""


class _Manifest(Model):
    kind: str
    arch: str
    variants: tuple[Built, ...] = Field(min_length=1, max_length=2)
    code_bytes: tuple[NonNegativeInt, ...]
    made_by: dict[str, str] = Field(default_factory=dict)
    """The versions of the core and the plugin, by which a later release can tell what conventions the code has."""
    copyable: tuple[str, ...] = ()
    """The inputs for which a copy will do, where a call has them overlap a written tensor."""


class Contents(NamedTuple):
    target: Target
    variants: Sequence[Built]
    """The last is the general one."""
    made_by: Mapping[str, str]
    copyable: tuple[str, ...]


def installed_versions(target: Target) -> dict[str, str]:
    plugins = (point.dist for point in metadata.entry_points(group=ENTRY_POINT_GROUP, name=target.kind))
    return {each.name: each.version for each in (*metadata.distributions(name="tilelang-core"), *plugins) if each}


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    write_whole(Path(path), packed(contents))


def packed(contents: Contents) -> bytes:
    target, variants, made_by, copyable = contents
    codes = [built.binary.code for built in variants]
    manifest = _Manifest(
        kind=target.kind,
        arch=target.arch,
        variants=tuple(_as_text(built.with_code(b"")) for built in variants),
        code_bytes=tuple(map(len, codes)),
        made_by=dict(made_by),
        copyable=copyable,
    )
    body = zlib.compress(b"".join([manifest.model_dump_json().encode(), b"\n", *codes]))
    return _HEADER.pack(_MARK, VERSION, hashlib.sha256(body).digest()) + body


def _as_text(built: Built) -> Built:
    """A file's name may have bytes that are no UTF-8."""

    def legible(span: Span | None) -> Span | None:
        return span and Span(span.file.encode(errors="replace").decode(), span.line, legible(span.caller))

    remarks = tuple(dataclasses.replace(remark, span=legible(remark.span)) for remark in built.remarks)
    return built.model_copy(update={"remarks": remarks})


def read(path: str | os.PathLike[str]) -> Contents:
    return unpacked(Path(path).read_bytes(), path)


def unpacked(data: bytes, path: str | os.PathLike[str]) -> Contents:
    """`path` is what errors call it."""
    if not _MARK.startswith(data[: len(_MARK)]):
        raise BundleError(f"{path} is not an exported kernel, or is damaged", fix="open what kernel.export wrote")
    again = "copy or export it again"
    if len(data) < _HEADER.size:
        raise BundleError(f"{path} is damaged: it ends after {len(data)} bytes", fix=again)
    (_, version, checksum), body = _HEADER.unpack_from(data), data[_HEADER.size :]
    if version > VERSION:
        cause = f"{path} is newer than this release: its format is version {version}, and this reads up to {VERSION}"
        raise BundleError(cause, fix="upgrade tilelang-core, or export the kernel with this release")
    if version < 1 or checksum != hashlib.sha256(body).digest():
        raise BundleError(f"{path} is damaged: its header or checksum does not match its contents", fix=again)
    try:
        manifest, variants = _unpack(zlib.decompress(body))
    except (ValueError, zlib.error) as error:
        raise BundleError(f"{path} is damaged: its manifest is not valid: {error}", fix=again) from None
    try:
        return Contents(_runnable_target(manifest), variants, manifest.made_by, manifest.copyable)
    except TargetError as error:
        raise TargetError(f"{path} was built for {manifest.arch}, but {error.cause}", fix=error.fix) from None


def _unpack(body: bytes) -> tuple[_Manifest, list[Built]]:
    text, _, codes = body.partition(b"\n")
    manifest = _Manifest.model_validate_json(text)
    if sum(manifest.code_bytes) != len(codes):
        raise ValueError(f"it lists {sum(manifest.code_bytes)} bytes of code, and there are {len(codes)}")
    variants = []
    for built, size in zip(manifest.variants, manifest.code_bytes, strict=True):
        variants.append(built.with_code(codes[:size]))
        codes = codes[size:]
    return manifest, variants


def _runnable_target(manifest: _Manifest) -> Target:
    """With no device present, any architecture will do: the kernel can be inspected, and a call is refused."""
    target = targets.parse({"kind": manifest.kind, "arch": manifest.arch})
    plugin = targets.plugin_of(target)
    present = targets.architecture_present(plugin)
    if found := verdicts.first_contact(target):
        fallback, verdict = found
        if verdict.failure and verdict.has_run:
            cause = f"that fails its self-check on this device: {verdict.failure}"
            raise TargetError(cause, fix=f"export it with target={fallback.arch!r}")
    if present in (None, target.arch):
        return target
    if present in plugin.backend.architectures and plugin.ask("tilelang_runs_on", target=target, arch=present):
        return target
    raise TargetError(f"this machine's architecture is {present}", fix=f"export it with target={present!r}")
