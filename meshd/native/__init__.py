"""The C core: atomics, waiting, copying and folding. It knows no policy."""

from meshd.native._core import *  # noqa: F403
