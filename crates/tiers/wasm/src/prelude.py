"""Runs before each Python program, and gives it the file modes that WASI lacks. `python.rs` is the other end."""

from collections.abc import Callable
from typing import Any


def _install() -> None:
    # This program's globals are cleared when it ends.
    import errno
    import os
    import shutil

    plain_open, plain_mkdir, plain_copystat = os.open, os.mkdir, shutil.copystat

    def with_mode(plain: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
        def stat(*arguments: Any, **keywords: Any) -> os.stat_result:
            about = plain(*arguments, **keywords)
            state: Any = about.__reduce__()[1]
            return os.stat_result((about.st_mode | about.st_atime_ns & 0o777, *state[0][1:]), state[1])

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if plain in supported:
                supported.add(stat)
        return stat

    def chmod(path: Any, mode: int, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> None:
        # A mode that its owner cannot read comes from `DirEntry.stat`, which still has no permission bits.
        if isinstance(path, int) or not mode & 0o400:
            raise OSError(errno.ENOTSUP, "in the wasm tier, chmod needs a path, and a mode that its owner can read")
        if follow_symlinks or not os.path.islink(path):
            os.symlink(f"\x01{mode & 0o777}", path, dir_fd=dir_fd)

    def open_(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_new = flags & os.O_CREAT and dir_fd is None and not os.path.lexists(path)
        descriptor = plain_open(path, flags, mode, dir_fd=dir_fd)
        if is_new:
            chmod(path, mode & 0o755 | 0o400, dir_fd=dir_fd)
        return descriptor

    def mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        plain_mkdir(path, mode, dir_fd=dir_fd)
        if mode & 0o755 != 0o755:
            chmod(path, mode & 0o755 | 0o400, dir_fd=dir_fd)

    def copystat(source: Any, target: Any, *, follow_symlinks: bool = True) -> None:
        plain_copystat(os.fspath(source), target, follow_symlinks=follow_symlinks)

    vars(os).update({name: with_mode(getattr(os, name)) for name in ("stat", "lstat", "fstat")})
    vars(os).update(chmod=chmod, open=open_, mkdir=mkdir)
    vars(shutil).update(copystat=copystat)


_install()
