"""`python boot.py CHANNEL_FD LIFELINE_FD (SCRIPT | -m MODULE) [ARG]...`: one rank of a script.

It runs as a file, so the interpreter need not have meshd installed.
"""

import os
import sys

if __name__ in ("__main__", "<run_path>"):  # the second in a child that multiprocessing spawns
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.path[0] == os.path.realpath(here):
        del sys.path[0]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("meshd: " + sys.executable + " is too old; scripts need Python 3.11 or later")

    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("meshd", os.path.join(os.path.dirname(here), "__init__.py"))
    assert spec and spec.loader
    sys.modules["meshd"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["meshd"])

if __name__ == "__main__":
    from meshd.script.main import main

    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
