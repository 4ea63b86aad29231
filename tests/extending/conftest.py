import pkgutil
import sys

import msgspec
import pytest

from scheduler.conftest import clean_up_processes  # noqa: F401


@pytest.fixture
def in_process_rpc(monkeypatch, tmp_path):
    """Run subprocess calls in this process, which saves an import of torch per call."""

    def round_trip(value):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value))

    def call_in_process(function, options=None, /, **arguments):
        return round_trip(next(pkgutil.resolve_name(function)(**round_trip(arguments))))

    monkeypatch.setattr("ridgeline.common.subprocess_rpc.call_in_subprocess", call_in_process)
    monkeypatch.setattr("ridgeline.scheduler.validation.call_in_subprocess", call_in_process)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__")):
            del sys.modules[name]
