"""Every process of `scripts/test` runs this first.

Most are short-lived, and import a million objects that the garbage collector would walk again and
again. It took an eighth of the tests' time.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register  # the first to be registered runs last
def _skip_the_last_collection():
    if "triton" not in sys.modules:  # whose bindings would report leaks
        gc.freeze()
