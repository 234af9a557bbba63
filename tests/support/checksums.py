"""The format's checksums, for tests that forge a snapshot."""

import ctypes
import json


class Hash(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def hash_of(data):
    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    return function(bytes(data), ctypes.c_size_t(len(data)))


def manifest_text(manifest):
    """With a checksum that is right."""
    head, tail = dict(list(manifest.items())[:3]), dict(list(manifest.items())[3:])
    opening = json.dumps(head | {"checksum": "0" * 32}, indent=2).removesuffix("\n}")
    text = f"{opening},{json.dumps(tail, separators=(',', ':'))[1:]}".encode()
    digest = hash_of(text)
    return text.replace(b"0" * 32, b"%016x%016x" % (digest.high, digest.low), 1)
