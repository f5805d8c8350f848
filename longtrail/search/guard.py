"""What the model may not read: addresses that are not public, and pages that hold benchmark answers."""

import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import unquote

from yarl import URL

from longtrail.core.search_config import SearchConfig

BENCHMARK_PAGES = (
    *("huggingface.co/datasets", "huggingface.co/api/datasets", "datasets-server.huggingface.co"),
    *("hf.co/datasets", "hf-mirror.com/datasets", "modelscope.cn/datasets", "kaggle.com/datasets"),
    *("browsecomp", "browse_comp", "simpleqa", "simple_qa", "simple-evals", "webwalker", "hotpotqa"),
    *("xbench-ai", "xbench.org", "2wikimultihop", "stonybrooknlp/musique"),
)
# `is_global` passes these, in some versions of Python or in all. The third is Azure's host agent.
_NOT_PUBLIC = [
    ip_network(block) for block in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "3fff::/20")
]
_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")


class PrivateAddressError(OSError):
    pass


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in b for b in _NOT_PUBLIC)


def public_socket(target: tuple[Any, ...]) -> socket.socket:
    """aiohttp asks for this with the very address that it will connect to, so DNS cannot slip one past."""
    family, kind, protocol, _, (host, *_) = target
    if not is_public(ip_address(host)):
        raise PrivateAddressError("not a public address")
    return socket.socket(family, kind, protocol)


class Blocklist:
    """An entry matches anywhere in a web address where a word starts, so it also finds archived copies."""

    def __init__(self, config: SearchConfig) -> None:
        entries = (*config.blocklist, *(BENCHMARK_PAGES if config.block_benchmarks else ()))
        bare = (re.sub(r"^\w+://(www\.)?|^\*?\.", "", unquote(entry.strip())) for entry in entries)
        choices = "|".join(re.escape(entry).replace(r"\*", r"\S{0,200}?") for entry in bare)
        self._pattern = re.compile(rf"(?<![a-z0-9])(?:{choices or '(?!)'})", re.IGNORECASE)

    def blocks(self, url: str) -> bool:
        if not url.lower().startswith(("http://", "https://")):
            return False
        try:
            # A port, a last dot in the host and `/./` all name the same page.
            parsed = URL(url)
            plain = (parsed.host or "").rstrip(".") + re.sub("/+", "/", parsed.path)
        except ValueError:
            plain = ""
        return bool(self._pattern.search(f"{unquote(url)} {plain}"))
