"""The `sparseloco` command in processes of its own."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

COMMAND = [sys.executable, "-m", "sparseloco"]


def sparseloco(*arguments, check=True):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert not check or done.returncode == 0, done.stderr
    return done


@contextmanager
def background(*arguments, command=COMMAND, **options):
    with subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def get(url):
    """The page's text, or None while nothing serves it."""
    with suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()
    return None
