"""A real S3 server on this host, for the benchmarks and the end-to-end tests."""

import os
import socket
import subprocess
from pathlib import Path

from harness import SOURCE, wait_until

MINIO = SOURCE / ".deps/s3/bin/minio"
KEY_ID, SECRET = "tester", "secret/for+tests"


def without_aws(environment: dict[str, str]) -> dict[str, str]:
    """With it, a command finds none of the user's credentials, and asks no metadata service."""
    return {name: value for name, value in environment.items() if not name.startswith("AWS_")} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class Minio:
    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        self.directory = directory
        directory.mkdir()
        with socket.create_server((host, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "eu-test-1",
        }
        settings = {"ROOT_USER": KEY_ID, "ROOT_PASSWORD": SECRET, "SITE_REGION": "eu-test-1"}
        settings |= {"UPDATE": "off", "BROWSER": "off"}
        command = ["setpriv", "--pdeathsig", "KILL", str(MINIO), "server", str(directory)]
        command += ["--address", f"{host}:{self.port}", "--certs-dir", f"{directory}/.certs"]
        self.process = subprocess.Popen(
            command,
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        health = f"{self.env['AWS_ENDPOINT_URL']}/minio/health/cluster"
        ask = ["curl", "--silent", "--fail", "--noproxy", "*", health]
        wait_until(lambda: subprocess.call(ask) == 0, "MinIO", 60, 0.05)

    def make_bucket(self, name: str) -> None:
        (self.directory / name).mkdir()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
