import shutil
import socket
import sys

import jax
import pytest

from tests.promises.manual import stand_ins


@pytest.fixture(scope="package")
def _stand_ins(tmp_path_factory):
    stand_ins.write(folder := tmp_path_factory.mktemp("stand_ins"))
    return folder


@pytest.fixture
def folder(_stand_ins, tmp_path, monkeypatch):
    """A reader's working directory, from which no host can be reached."""

    def refuse(*arguments, **options):
        pytest.fail("An example tried to reach a host. Give it a stand-in, or list it in NOT_RUN.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(jax.distributed, "initialize", refuse)
    monkeypatch.chdir(shutil.copytree(_stand_ins, tmp_path, dirs_exist_ok=True))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)
