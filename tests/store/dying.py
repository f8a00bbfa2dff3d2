"""Takes MODULE NAME before|after COMMAND: runs the command, and dies at that function's first call."""

import importlib
import os
import signal
import sys
from functools import reduce

from tapeduck.cli.main import main

module, name, when = sys.argv[1:4]
del sys.argv[1:4]
*owners, attribute = name.split(".")
owner = reduce(getattr, owners, importlib.import_module(module))
original = getattr(owner, attribute)


def die(*arguments, **keywords):
    if when == "after":
        original(*arguments, **keywords)
    os.kill(os.getpid(), signal.SIGKILL)


setattr(owner, attribute, die)
main()
