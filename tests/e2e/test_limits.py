"""Promise: a manifest that claims too much gets a clear answer, within little memory."""

import json
import os

import pytest

from checksums import manifest_text

pytestmark = pytest.mark.job_size("small")


def write_manifest(path, manifest):
    path.write_bytes(manifest_text(manifest))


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
