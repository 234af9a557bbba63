"""ckpt as a user gets it."""

import shutil
import subprocess
from pathlib import Path

from rig import BUILD


def unpack(rig, generator):
    """Makes the package, "DEB" or "TGZ", and returns its tree, under an awkward name."""
    run = subprocess.check_output
    run(["cpack", "-G", generator, "-B", rig.path("packages")], cwd=BUILD)
    (package,) = rig.path("packages").glob("ckpt*")
    rig.path("unpacked").mkdir()
    command = ["dpkg", "-x", package, "."] if generator == "DEB" else ["tar", "xf", package]
    run(command, cwd=rig.path("unpacked"))
    return Path(shutil.move(next(rig.path("unpacked").iterdir()), rig.path("b ç")))
