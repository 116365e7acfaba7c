"""A plugin that puts the engine which `make test-sanitized` built in place of the installed one."""

import importlib.util
import os
import sys
from pathlib import Path

NAME = "headlong.core._native"

(_library,) = Path(os.environ["HEADLONG_SANITIZED"]).glob("_native.*.so")
_spec = importlib.util.spec_from_file_location(NAME, _library)
sys.modules[NAME] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[NAME])


def pytest_sessionstart():
    from headlong.core import _native

    assert Path(_native.__file__).samefile(_library)
