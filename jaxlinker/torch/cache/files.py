"""Whether the files of the imported modules are those that another process had."""

import functools
import os
import sys
from types import ModuleType

# For each module: its file, with the size and the time of the last change if it exists.
Files = dict[str, tuple[str, tuple[int, int] | None]]


@functools.cache
def _stamp(path: str) -> tuple[int, int] | None:
    """Look at a file only once, since a later edit does not reach the code that was loaded."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def imported() -> Files:
    """Describe the files of the modules that are imported now, except those of Python itself."""
    found = {}
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and name.partition(".")[0] not in sys.stdlib_module_names:
            if isinstance(path := vars(module).get("__file__"), str):
                found[name] = path, _stamp(path)
    return found


def are_unchanged(files: Files) -> bool:
    """Whether each of these modules has been loaded from the same file here, or still can be."""
    own = imported()
    return all(own.get(name, (old[0], _stamp(old[0]))) == old for name, old in files.items())


imported()
