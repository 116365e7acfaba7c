"""Commands on a real Ray cluster, which each test starts on this machine."""

import ipaddress
import subprocess
import sys
import time

import psutil


def start(*arguments, **popen):
    command = [sys.executable, "-m", "headlong", *map(str, arguments)]
    return psutil.Popen(command, stderr=subprocess.PIPE, text=True, **popen)


def until(ready, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := ready()):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def descendants(process, name):
    found = []
    for child in process.children(recursive=True):
        try:
            found += [child] * (name in " ".join(child.cmdline()))
        except psutil.NoSuchProcess:
            continue
    return found


def outside_addresses(process):
    """Where it and its children listen or talk, other than on loopback."""
    ids = {process.pid, *(child.pid for child in process.children(recursive=True))}
    ends = [
        ipaddress.ip_address(end.ip)
        for link in psutil.net_connections()
        for end in (link.laddr, link.raddr)
        if link.pid in ids and end
    ]
    assert ends
    return [end for end in ends if not (getattr(end, "ipv4_mapped", None) or end).is_loopback]
