"""Headless Chromium, restricted to localhost."""

import os
import shutil

import pytest


def make_chromium_command(profile_directory, *extra_flags):
    """Return the command line, to which a URL must be appended. Skip the test without Chromium."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    flags = [
        *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
        *("disable-background-networking", "disable-component-update"),
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"user-data-dir={profile_directory}",
        *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *extra_flags,
    ]
    return [browser, *(f"--{flag}" for flag in flags)]
