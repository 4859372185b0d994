"""Measure how quickly zip files that exceed the limits are rejected, under a memory cap.

    python benchmarks/archive_limits.py [--cap-mb 512]

Each file is loaded in a new process. Its address space may grow by at most `--cap-mb` after the
imports, which requires Linux.
"""

import argparse
import os
import resource
import struct
import tempfile
import time
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from loading import run_in_new_process

from multibox.data.archives import MAX_ENTRY_COUNT
from multibox.data.loading import load_dataset
from multibox.utils.errors import MultiboxError


def write_archives(directory):
    with ZipFile(directory / "entries.zip", "w") as archive:
        for index in range(MAX_ENTRY_COUNT + 1):
            archive.writestr(f"{index}.txt", b"")
    with (
        ZipFile(directory / "ratio.zip", "w", ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("zeros.txt", "w") as entry,
    ):
        for _ in range(1024):
            entry.write(bytes(1 << 20))
    # The same gigabyte of zeros, with a declared size of 100 bytes in the entry table.
    content = bytearray((directory / "ratio.zip").read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 100)
    (directory / "wrong-size.zip").write_bytes(content)
    with ZipFile(directory / "path.zip", "w") as archive:
        archive.writestr("../outside.txt", b"x")


def measure_rejection(path, cap_mb):
    """Return the duration in seconds, and the error message."""
    os.environ["MULTIBOX_CACHE"] = str(path.parent / "cache")
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (cap_mb << 20),) * 2)
    start = time.perf_counter()
    try:
        load_dataset(path)
    except MultiboxError as error:
        return time.perf_counter() - start, str(error).removeprefix(f"{path}: ")
    raise AssertionError(f"{path} was accepted")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cap-mb", type=int, default=512)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_archives(Path(directory))
        for path in sorted(Path(directory).glob("*.zip")):
            seconds, message = run_in_new_process(measure_rejection, path, options.cap_mb)
            print(f"{path.name:16}{seconds:6.3f} s  {message}")


if __name__ == "__main__":
    main()
