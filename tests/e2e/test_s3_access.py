"""Credentials, endpoints, and the mistakes that people make with them. All on loopback."""

import datetime
import json
import ssl
import subprocess
import time
import urllib.parse

import pytest

from minio import KEY_ID, SECRET
from rig import CKPT
from s3_rig import Exchange, MockServer, error_body

pytestmark = pytest.mark.job_size("small")

NO_KEY = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def id_of_failure(rig, url, env, *phrases):
    outcome = rig.ckpt("list", url, "--verbose", env=env, code=3).says(*phrases)
    assert SECRET not in outcome.stderr + json.dumps(outcome)
    return outcome["error"]["id"]


def test_each_mistake_has_its_own_error(rig, bucket):
    url = bucket.url()
    assert id_of_failure(rig, "s3://missing", {}, "no bucket") == "no-bucket"
    for name in NO_KEY:
        assert id_of_failure(rig, url, {name: "wrong"}, "AWS_ACCESS_KEY_ID") == "bad-credentials"
    assert id_of_failure(rig, url, NO_KEY, "sudo") == "no-credentials"
    assert id_of_failure(rig, url, {"AWS_REGION": "mars-1"}, "eu-test-1") == "wrong-region"
    assert id_of_failure(rig, url, {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "http") == "bad-setting"
    closed = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    assert id_of_failure(rig, url, closed, "127.0.0.1:1") == "peer-unreachable"

    def answering(*answer):
        bucket.proxy.respond = lambda exchange: exchange.answer(*answer)

    answering(301, error_body("PermanentRedirect"), {"x-amz-bucket-region": "ap-south-1"})
    assert id_of_failure(rig, url, {}, "AWS_REGION to ap-south-1") == "wrong-region"
    answering(403, f"<Error><Code>AccessDenied</Code><Message>{SECRET}</Message></Error>".encode())
    assert id_of_failure(rig, url, {}, "s3:ListBucket") == "not-permitted"
    answering(403, error_body("RequestTimeTooSkewed"))
    bucket.proxy.clock_ahead = 7205
    assert id_of_failure(rig, url, {}, "clock is 720") == "clock-skew"


def test_a_lost_slash_does_not_keep_the_snapshot_on_this_node(rig):
    rig.save(rig.job(gpu=0), to="s3:/bucket/snap", code=2).says("s3://BUCKET/NAME")


def test_a_key_may_be_limited_to_a_folder_and_lack_the_right_to_delete(rig, bucket):
    forbidden = set()

    def guard(exchange):
        path, _, query = urllib.parse.unquote(exchange.path).partition("?")
        is_within = "prefix=team/" in query or path.startswith(f"/{bucket.name}/team/")
        if is_within and exchange.command not in forbidden:
            return exchange.relay()
        return exchange.answer(403, error_body("AccessDenied"))

    bucket.proxy.respond = guard
    job = rig.job()
    rig.save(job, to=bucket.url("team"))
    rig.ckpt("delete", bucket.url("team"))
    rig.save(job, to=bucket.url("team/first"))
    forbidden.add("DELETE")
    other = rig.start(["sleep", "1000"], ready=0)
    rig.save(other, "--parent", bucket.url("team/first"), to=bucket.url("team/second"))
    rig.ckpt("verify", bucket.url("team/second"))
    forbidden.clear()
    assert len(rig.ckpt("prune", bucket.url("team"), "--keep", 1)["removed"]) == 1
    assert id_of_failure(rig, bucket.url("other"), {}, "s3:ListBucket") == "not-permitted"


def test_a_private_authority_is_trusted_only_when_named(rig, bucket):
    key, certificate = rig.path("tls.key"), rig.path("tls.pem")
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    rig.env["AWS_ENDPOINT_URL_S3"] = MockServer(rig, Exchange.relay, bucket.minio.port, tls).url
    assert id_of_failure(rig, bucket.url(), {}, "AWS_CA_BUNDLE") == "bad-certificate"
    rig.env["AWS_CA_BUNDLE"] = certificate
    job = rig.job()
    rig.stop(job, to=bucket.url("snap"))
    rig.restore(source=bucket.url("snap"))
    job.check()


def test_profiles_give_keys_roles_and_programs(rig, bucket):
    key = json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET})
    rig.path("key.json").write_text(key)
    rig.path("credentials").write_text(
        f"\ufeff[base]\r\naws_access_key_id = {KEY_ID} \r\naws_secret_access_key={SECRET}\r\n"
    )
    rig.path("config").write_text(
        f"[profile program]#main\ncredential_process = true ; cat\n  {rig.path('key.json')}\n"
        "[profile typo]\nrole_arn = r\nsource_profile = bse\n"
        "[profile role]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = base\n"
        "[profile loop]\nrole_arn = r\nsource_profile = loop\n"
        "[profile sso]\nsso_session = s\n"
    )
    files = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    rig.env |= NO_KEY | {name: rig.path(file) for name, file in files.items()}
    for profile in ("base", "program", "role"):
        rig.ckpt("list", bucket.url(), env={"AWS_PROFILE": profile})
    assert [method for method, _, _ in bucket.proxy.seen].count("POST") == 1
    for profile, phrase in (
        ("loop", "its own"),
        ("sso", "export-credentials"),
        ("x", "no AWS"),
        ("typo", "bse"),
    ):
        id_of_failure(rig, bucket.url(), {"AWS_PROFILE": profile}, phrase)


class Issuer:
    """Hands out real temporary keys, and has the proxy take each for only two seconds."""

    def __init__(self, rig, bucket, source):
        self._sts, self.expiries, self.secrets = bucket.client_of("sts"), {}, ["identity-token"]
        token = rig.path("token")
        token.write_text("identity-token\r\n")
        url = MockServer(rig, getattr(self, source)).url
        bucket.proxy.respond = self.guard
        rig.env |= (
            NO_KEY
            | {
                "web_identity": {
                    "AWS_WEB_IDENTITY_TOKEN_FILE": token,
                    "AWS_ROLE_ARN": "arn:aws:iam::1:role/r",
                    "AWS_ENDPOINT_URL_STS": url,
                },
                "container": {
                    "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/v1/credentials",
                    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token,
                },
                "instance": {
                    "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
                    "AWS_EC2_METADATA_DISABLED": "",
                },
            }[source]
        )

    def issue(self, token_field):
        key = self._sts.assume_role(RoleArn="arn:aws:iam::1:role/r", RoleSessionName="test")
        key, end = key["Credentials"], int(time.time()) + 3
        self.expiries[key["SessionToken"]] = end
        self.secrets += [key["SecretAccessKey"], key["SessionToken"]]
        key[token_field] = key.pop("SessionToken")
        return key | {"Expiration": datetime.datetime.fromtimestamp(end, datetime.UTC).isoformat()}

    def guard(self, exchange):
        if time.time() > self.expiries[exchange.headers["x-amz-security-token"]]:
            return exchange.answer(400, error_body("ExpiredToken"))
        time.sleep(0.6)
        return exchange.relay()

    def web_identity(self, exchange):
        form = dict(urllib.parse.parse_qsl(exchange.body.decode()))
        assert (form["WebIdentityToken"], form["RoleArn"]) == (
            self.secrets[0],
            "arn:aws:iam::1:role/r",
        )
        fields = "".join(f"<{k}>{v}</{k}>" for k, v in self.issue("SessionToken").items())
        name = form["Action"]
        result = f"<{name}Result><Credentials>{fields}</Credentials></{name}Result>"
        exchange.answer(200, f"<{name}Response>{result}</{name}Response>".encode())

    def container(self, exchange):
        assert exchange.headers["Authorization"] == self.secrets[0]
        exchange.answer(200, json.dumps(self.issue("Token")).encode())

    def instance(self, exchange):
        if (exchange.command, exchange.path) == ("PUT", "/latest/api/token"):
            return exchange.answer(200, self.secrets[0].encode())
        assert exchange.headers["x-aws-ec2-metadata-token"] == self.secrets[0]
        role = exchange.path.removeprefix("/latest/meta-data/iam/security-credentials/")
        return exchange.answer(
            200, json.dumps(self.issue("Token")).encode() if role == "r" else b"r"
        )


@pytest.mark.parametrize("source", ["web_identity", "container", "instance"])
def test_temporary_keys_are_renewed_within_a_save_and_reach_no_output(rig, bucket, source):
    job = rig.job()
    issuer = Issuer(rig, bucket, source)
    saved = rig.save(job, "--verbose", "--trace", rig.path("trace"), to=bucket.url("snap"))
    assert len(issuer.expiries) >= 2
    outputs = [(saved.stderr + json.dumps(saved)).encode(), rig.path("trace").read_bytes()]
    outputs += map(bucket.get, bucket.names())
    assert not any(secret.encode() in output for secret in issuer.secrets for output in outputs)


def test_only_s3_loads_libcurl(rig, bucket):
    def loads_it(location):
        env = rig.environment({"LD_DEBUG": "files"}, None)
        return (
            b"libcurl"
            in subprocess.run(
                [CKPT, "list", location], env=env, capture_output=True, check=True
            ).stderr
        )

    assert (loads_it(rig.root), loads_it(bucket.url())) == (False, True)
