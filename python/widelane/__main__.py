"""The `widelane` command, which is the native program in the package's folder `bin`."""

import os
import signal
import subprocess
import sys

from ._model import PROGRAMS


def main() -> None:
    program = PROGRAMS / ("widelane.exe" if sys.platform == "win32" else "widelane")
    if not program.exists():
        sys.exit(f"error: {program} is missing; install a wheel that tools/build-wheel has made")
    if sys.platform == "win32":
        # Windows has no exec that keeps the console. Ctrl-C is the program's to handle.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(subprocess.call([program, *sys.argv[1:]]))
    os.execv(program, ["widelane", *sys.argv[1:]])


if __name__ == "__main__":
    main()
