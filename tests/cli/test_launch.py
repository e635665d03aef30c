import socket
from types import SimpleNamespace

import psutil
import pytest

from finetune import UserError
from finetune.cli.launch import get_loopback_interface


def test_loopback_interface_is_identified_by_address(monkeypatch):
    interfaces = {
        "eth0": [SimpleNamespace(family=socket.AF_INET6, address="fe80::1%eth0")],
        "lo": [SimpleNamespace(family=psutil.AF_LINK, address="00:00:00:00:00:00")],
        "loopback0": [SimpleNamespace(family=socket.AF_INET, address="127.0.0.1")],
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert get_loopback_interface() == "loopback0"
    del interfaces["loopback0"]
    with pytest.raises(UserError, match="GLOO_SOCKET_IFNAME"):
        get_loopback_interface()
