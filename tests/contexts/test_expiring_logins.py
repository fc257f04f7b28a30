"""Credentials for AWS and Google that expire during a run."""

import contextlib
import hashlib
import io
import json
import time

import pytest

from dispatcher import Machine
from dispatcher.contexts import aws, retrying
from dispatcher.contexts.gcs import sdk
from dispatcher.errors import RemoteError, TryLaterError
from tests.backends.aws import configure
from tests.backends.google_cloud import google_cloud
from tests.support.answering import server
from tests.support.waiting import until

pytestmark = pytest.mark.cloud


def error_of(call):
    try:
        call()
    except RemoteError as error:
        return error
    return None


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """Writes a profile with temporary keys, as a tool that fetches them does."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def write(token):
        keys = f"aws_access_key_id=testing\naws_secret_access_key=testing123\naws_session_token={token}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}")

    write("first-token")
    return write


def test_a_driver_waits_for_new_keys_and_goes_on_with_them(lab, log_in):
    with configure(lab, "AWSBatch", "Local"):
        driver = lab.drive(lab.file(lab.tasks(2, lab.gate()), {"max_jobs": 1}, {"retry_count": 0}))
        lab.wait_for("t0")
        lab.batch.expired.add("first-token")
        said = next(line for line in driver.stdout if "expired" in line)
        log_in("second-token")
        lab.open()
        assert driver.wait() == 0
    assert "aws sso login" in said and "first-token" not in said
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_keys_that_had_expired_from_the_start_fail_at_once(lab, log_in):
    with configure(lab, "AWSBatch", "Local"):
        lab.batch.expired.add("first-token")
        error = error_of(lambda: lab.load_machine().list_jobs("main"))
    assert not isinstance(error, TryLaterError) and "aws sso login" in str(error)


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidAccessKeyId"])
def test_what_the_bucket_has_accepted_counts_for_every_call(log_in, monkeypatch, code):
    monkeypatch.setattr(aws, "ATTEMPTS", 1)
    valid = ["first-token"]

    def answer(request):
        if request.headers["X-Amz-Security-Token"] in valid:
            return 200, ""
        if request.path.startswith("/v1/"):
            return 403, json.dumps({"__type": "ExpiredTokenException", "message": "The token is expired"})
        return 400, "" if request.command == "HEAD" else f"<Error><Code>{code}</Code></Error>"

    with server(answer) as url:
        machine = Machine("AWSBatch", "S3", remote_root="s3://bucket", remote_profile={"endpoint_url": url})
        store = machine.context
        calls = [
            lambda: store.put_object("a", io.BytesIO(b"")),
            lambda: store.copy_object("a", "b"),
            lambda: machine.list_jobs("main"),
        ]
        calls[0]()
        valid[0] = "second-token"
        assert [type(error_of(call)) for call in calls] == [TryLaterError] * 3
        log_in("second-token")
        assert error_of(calls[0]) is None


def test_keys_from_the_environment_are_said_to_need_a_restart(lab, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "first-token")
    monkeypatch.setattr(aws, "ATTEMPTS", 1)
    with configure(lab, "AWSBatch", "Local"):
        machine = lab.load_machine()
        machine.list_jobs("main")
        lab.batch.expired.add("first-token")
        with pytest.raises(TryLaterError, match="export new ones and run it again"):
            machine.list_jobs("main")


def test_a_single_sign_on_that_ends_names_the_profiles_own_command(lab, tmp_path, monkeypatch):
    from botocore.credentials import SSOProvider

    start, sessions = "http://127.0.0.1/start", ["first-session"]
    settings = f"sso_start_url={start}\nsso_region=us-east-1\nsso_account_id=123456789012\nsso_role_name=user\n"
    (tmp_path / "config").write_text(f"[profile lab]\n{settings}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path))

    def sign_on(session):
        token = {"accessToken": session, "expiresAt": "2999-01-01T00:00:00Z"}
        (tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))

    def portal(request):
        if request.headers["x-amz-sso_bearer_token"] not in sessions:
            return 401, json.dumps({"__type": "UnauthorizedException", "message": "Session token not found or invalid"})
        keys = {"accessKeyId": "testing", "secretAccessKey": "testing123", "sessionToken": "token"}
        return 200, json.dumps({"roleCredentials": {**keys, "expiration": int(time.time() + 3) * 1000}})

    with configure(lab, "AWSBatch", "Local"), server(portal) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        lab.machine["remote_profile"]["profile"] = "lab"
        machine = lab.load_machine()
        sign_on("first-session")
        machine.list_jobs("main")
        sessions[0] = "second-session"
        error = until(lambda: error_of(lambda: machine.list_jobs("main")))
        assert type(error) is TryLaterError and "`aws sso login --profile lab`" in str(error)
        sign_on("second-session")
        assert machine.list_jobs("main") == []


def test_the_aws_extra_brings_what_a_profile_from_aws_login_needs(lab, tmp_path, monkeypatch, log_in):
    (tmp_path / "config").write_text("[profile lab]\nlogin_session=arn:aws:iam::123456789012:user/me\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    with configure(lab, "AWSBatch", "Local"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", lab.batch.url)
        lab.machine["remote_profile"]["profile"] = "lab"
        error = error_of(lambda: lab.load_machine().list_jobs("main"))
    assert type(error) is RemoteError and "login session token" in str(error) and "`aws login" in str(error)


def test_a_google_login_that_ends_is_waited_for_and_read_again(lab, monkeypatch):
    from google.oauth2.credentials import Credentials

    on_disk, valid = ["first-login"], ["first-login"]

    def tokens(request):
        if f"refresh_token={valid[0]}" in request.body:
            return 200, json.dumps({"access_token": "token", "expires_in": 1})
        return 400, json.dumps({"error": "invalid_grant", "error_description": "Token has been expired or revoked."})

    with google_cloud(lab), server(tokens) as url, contextlib.closing(lab.load_machine()) as machine:
        client = {"token_uri": url, "client_id": "i", "client_secret": "s"}
        monkeypatch.setattr(sdk, "credentials", lambda endpoint: Credentials(None, on_disk[0], **client))
        monkeypatch.setattr(retrying, "PAUSES", ())
        calls = [lambda: machine.context.list_objects(""), machine.list_jobs]
        calls[0]()
        valid[0] = "second-login"
        for error in map(error_of, calls):
            assert type(error) is TryLaterError and "`gcloud auth application-default login`" in str(error)
            assert "first-login" not in str(error)
        on_disk[0] = "second-login"
        assert [call() for call in calls] == [[], []]
