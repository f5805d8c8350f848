"""Addresses are only classified here. Nothing is sent to them."""

from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtrail.core.search_config import SearchConfig
from longtrail.search.guard import Blocklist, is_public

PRIVATE = """0.0.0.0 0.1.2.3 10.0.0.1
100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 203.0.113.5 224.0.0.1 233.1.1.1 240.0.0.1
255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1
2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff0e::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_these_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "172.32.0.1", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
)
def test_these_are(address):
    assert is_public(ip_address(address))


@given(st.ip_addresses(v=4) | st.sampled_from(PRIVATE.split()[:19]).map(IPv4Address))
def test_an_ipv4_address_is_judged_the_same_inside_an_ipv6_one(inner):
    wrapped = (f"::ffff:{inner}", f"64:ff9b::{inner}", 0x2002 << 112 | int(inner) << 80)
    assert {is_public(IPv6Address(address)) for address in wrapped} == {is_public(inner)}


@pytest.mark.parametrize(
    ("url", "blocked"),
    [
        ("https://huggingface.co/datasets/a/b", True),
        ("HTTPS://HuggingFace.co.:443//x/../%64atasets/a", True),
        ("https://web.archive.org/web/2025/https://huggingface.co/datasets/a", True),
        ("https://github.com/a/BrowseComp-ZH/blob/main/data", True),
        ("https://mobile.x.com/post", True),
        ("https://www.answers.example/quiz/7/key", True),
        ("https://answers.example/quiz/7", False),
        ("https://netflix.com/title", False),
        ("https://huggingface.co/blog", False),
        ("local://HotpotQA", False),
        ("http://[broken", False),
    ],
)
def test_the_blocklist_adds_to_the_benchmark_pages(url, blocked):
    config = SearchConfig(blocklist=["x.com", "https://www.answers.example/*/key"])
    assert Blocklist(config).blocks(url) is blocked
    assert not Blocklist(SearchConfig(block_benchmarks=False)).blocks(url)
