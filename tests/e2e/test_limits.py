"""Promise: a manifest that claims too much gets a clear answer, within little memory."""

import ctypes
import json
import os

import pytest


class Hash(ctypes.Structure):
    _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))


def write_manifest(path, manifest):
    """With a checksum that is right."""
    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    head, tail = dict(list(manifest.items())[:3]), dict(list(manifest.items())[3:])
    opening = json.dumps(head | {"checksum": "0" * 32}, indent=2).removesuffix("\n}")
    text = f"{opening},{json.dumps(tail, separators=(',', ':'))[1:]}".encode()
    digest = function(text, ctypes.c_size_t(len(text)))
    path.write_bytes(text.replace(b"0" * 32, b"%016x%016x" % (digest.high, digest.low), 1))


def stream(manifest, prefix):
    return next(entry for entry in manifest["streams"] if entry["name"].startswith(prefix))


def big_index(manifest, snapshot):
    manifest["index"]["bytes"] = 16 + 56 * (1 << 24)
    os.truncate(snapshot / manifest["index"]["name"], manifest["index"]["bytes"])


CLAIMS = {
    "index": big_index,
    "small stream": lambda manifest, _: stream(manifest, "files.img").update(bytes=900 << 20),
    "pages": lambda manifest, _: stream(manifest, "pages-").update(bytes=60 << 40),
    "GPU image": lambda manifest, _: stream(manifest, "gpu-").update(bytes=60 << 40),
    "numbers": lambda manifest, _: manifest["processes"][0].update(threads=[1] * 15_000_000),
    "objects": lambda manifest, _: manifest.update(extra=[{}] * 10_000_000),
    "GPUs": lambda manifest, _: manifest["host"].update(gpus=manifest["host"]["gpus"] * 200_000),
    "name": lambda manifest, _: stream(manifest, "files.img").update(
        name="\\" * 15_000_000, bytes=60 << 40
    ),
}


@pytest.mark.simulated
@pytest.mark.parametrize("claim", CLAIMS)
def test_a_manifest_that_claims_too_much_is_refused(rig, claim):
    job = rig.job()
    rig.stop(job)
    path = rig.path("snap/manifest.json")
    manifest = json.loads(path.read_text())
    write_manifest(path, manifest)
    limited = rig.limit_memory(512 << 20)
    rig.ckpt("verify", rig.path(), prefix=limited)

    CLAIMS[claim](manifest, rig.path())
    write_manifest(path, manifest)
    outcome = rig.restore(prefix=limited, code=None).says()
    assert outcome.code in (3, 4), outcome.stderr[:500]
    assert not job.alive()
    for command in (["inspect"], ["verify"], ["check", "--from"]):
        assert rig.ckpt(*command, rig.path(), prefix=limited, code=None).code in (0, 3, 4)
