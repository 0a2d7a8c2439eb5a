"""The explorer as a user starts it, and a real browser that can reach nothing but this machine."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def exploring(store, *flags):
    """Gives the address of the first screen, and the token."""
    command = [sys.executable, "-m", "actdb", "explore", str(store), "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip().split("?token=")
        finally:
            process.terminate()
        assert process.wait(30) == 0


@contextmanager
def browser():
    # The name stranger.test leads here, as after DNS rebinding. No other is looked up.
    rules = "--host-resolver-rules=MAP stranger.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    path = shutil.which("chromium")
    assert path, "This needs chromium on the PATH."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=[rules]) as chromium:
        yield chromium


def settle(page, seconds=90):
    """Wait until no panel is still being made."""
    page.wait_for_load_state()
    page.locator("[data-job]").first.wait_for(state="detached", timeout=1000 * seconds)
