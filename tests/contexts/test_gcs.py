"""GCSContext against the emulator: the driver's client, and the job's."""

import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.contexts import archive
from dispatcher.contexts.gcs import context as gcs
from dispatcher.contexts.gcs import sdk
from dispatcher.errors import ConfigError, FileError, RemoteError, TryLaterError
from dispatcher.model import Run
from tests.backends.google_cloud import google_cloud
from tests.standins.google_http import Refusal

pytestmark = pytest.mark.cloud
PART = 256 << 10
TOKEN = "ya29.not-a-real_token"


@pytest.fixture
def storage(lab):
    with google_cloud(lab) as cloud:
        yield cloud.storage


@pytest.fixture
def store(lab, storage, monkeypatch):
    monkeypatch.setattr(gcs, "PART", PART)
    monkeypatch.setattr(gcs, "FIRST_PART", PART // 2)
    with contextlib.closing(lab.load_machine()) as machine:
        yield machine.context


def read(store, key, offset=0):
    blocks = store.get_object(key, offset)
    return None if blocks is None else b"".join(blocks)


def shell(store, folder, text, path=os.defpath):
    command = ["/bin/sh", "-c", f"{store.client_script()}\n{text}"]
    return subprocess.run(command, cwd=folder, env={"PATH": path}, capture_output=True, text=True)


@pytest.mark.parametrize("size", [0, 1, PART // 2, PART - 1, PART, PART * 3 // 2, 2 * PART, 2 * PART + 7])
def test_objects_of_any_size_come_back_whole_and_from_an_offset(store, size):
    data = random.Random(size).randbytes(size)
    store.put_object("k", archive.BlockReader(data[i : i + 1000] for i in range(0, size, 1000)))
    assert list(store.list_objects("k")) == [("k", size)]
    for offset in (0, size // 3, size, size + 5):
        assert read(store, "k", offset) == data[offset:]
    assert read(store, "absent") is None


def test_an_input_that_breaks_off_stores_nothing(store, storage):
    def blocks():
        yield bytes(2 * PART + 1)
        raise FileError("it changed")

    with pytest.raises(FileError, match="it changed"):
        store.put_object("k", archive.reader(blocks()))
    assert storage.count("PUT /upload") and not storage.objects


def test_of_many_who_create_one_object_exactly_one_succeeds(store, tmp_path):
    def claim(number):
        return shell(store, tmp_path, f"echo {number} >{number}; store_create {number} claim").returncode

    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(claim, range(6)))
    assert sorted(statuses) == [0, 1, 1, 1, 1, 1]
    store.create_object("claim", b"the driver's")
    assert read(store, "claim") == b"%d\n" % statuses.index(0)


@pytest.mark.parametrize("fault", ["cut", "lost", 503, 429])
@pytest.mark.parametrize("part", [0, 1])
def test_only_the_spoilt_part_of_a_download_is_fetched_again(store, storage, fault, part):
    store.put_object("k", io.BytesIO(bytes(PART + 10)))
    storage.fail("GET /download", fault, skip=part)
    assert read(store, "k") == bytes(PART + 10) and storage.count("GET /download") == 3


@pytest.mark.parametrize(("fault", "part", "times"), [("damaged", 0, 1), ("damaged", 1, 1), (503, 1, 4)])
def test_a_download_that_is_damaged_or_fails_on_is_a_passing_fault(store, storage, fault, part, times):
    store.put_object("k", io.BytesIO(bytes(PART + 10)))
    storage.fail("GET /download", fault, times, skip=part)
    with pytest.raises(TryLaterError):
        read(store, "k")
    assert read(store, "k") == bytes(PART + 10)


def test_two_versions_of_an_object_are_never_spliced(store):
    store.put_object("k", io.BytesIO(b"a" * (PART + 10)))
    blocks = store.get_object("k", 1)
    store.put_object("k", io.BytesIO(b"b" * (PART + 10)))
    with pytest.raises(TryLaterError, match="replaced"):
        list(blocks)


@pytest.mark.parametrize("fault", ["lost", 503])
def test_an_error_does_not_give_away_the_address_of_an_upload(store, storage, monkeypatch, fault):
    monkeypatch.setattr(gcs, "PART_PATIENCE", 0)
    storage.fail("PUT /upload", fault)
    with pytest.raises(TryLaterError) as caught:
        store.put_object("k", io.BytesIO(bytes(PART + 1)))
    assert "upload_id" not in str(caught.value)
    assert storage.count("PUT /upload") == 1


def test_only_the_objects_that_fail_are_sent_again(store, storage, tmp_path):
    storage.noise, storage.page_size = 0.05, 30
    run, files = Run("r", tmp_path), {f"tags/{i}": b"%d" % i for i in range(100)}
    store.write(run, files)
    assert 100 < storage.count("POST /upload") < 115
    assert store.read(run, dict.fromkeys(files, 0)) == files


@pytest.mark.parametrize("program", ["python3", "gcloud"])
def test_the_jobs_client_needs_no_curl(store, tmp_path, program):
    (image := tmp_path / "bin").mkdir()
    for name in ("mv", "rm", "cat"):
        (image / name).symlink_to(shutil.which(name))
    if program == "gcloud":  # A mock: all that is asked of it is where its Python is.
        (image / program).write_text(f"#!/bin/sh\necho {sys.executable}")
        (image / program).chmod(0o755)
    else:
        (image / program).symlink_to(sys.executable)
    text = "echo 1 >a; store_get k b; echo $?; store_create a k; store_create a k; echo $?; store_get k b; cat b"
    assert shell(store, tmp_path, text, str(image)).stdout == "1\n1\n1\n"


def test_listing_follows_pages_and_deleting_goes_in_batches(store, storage):
    keys = [f"run/{i:03}" for i in range(150)]
    for key in [*keys, "other"]:
        store.create_object(key, b"x")
    storage.page_size = 40
    assert [key for key, _ in store.list_objects("run/")] == keys
    store.delete_objects(keys[:120])
    assert (storage.count("POST /batch"), storage.count("^DELETE")) == (2, 0)
    store.delete_objects(keys[115:])
    assert list(storage.objects) == ["my runs/é/other"]


def test_a_missing_bucket_and_a_refusal_are_permanent(lab, store, storage):
    with contextlib.closing(lab.load_machine(remote_root="gs://elsewhere")) as machine:
        with pytest.raises(RemoteError, match=r"gs://elsewhere.*does not exist") as caught:
            machine.context.put_object("k", io.BytesIO(b""))
        assert caught.type is RemoteError
    storage.fail("GET", Refusal(403, "me@example.org does not have storage.objects.list access"))
    with pytest.raises(RemoteError, match=r"storage\.objects\.list") as caught:
        store.list_objects("")
    assert caught.type is RemoteError


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [({"error": "invalid_grant"}, RemoteError), ({"error": "temporarily_unavailable"}, TryLaterError)],
)
def test_a_revoked_login_fails_at_once_and_a_busy_token_service_does_not(
    store, storage, monkeypatch, refusal, expected
):
    from google.auth import _exponential_backoff
    from google.oauth2.credentials import Credentials

    answer = Refusal(400, "")
    answer.reply.body = json.dumps(refusal).encode()
    storage.fail("POST /token", answer, times=99)
    login = Credentials(None, "my-secret", token_uri=f"{storage.url}/token", client_id="i", client_secret="my-secret")
    monkeypatch.setattr(sdk, "credentials", lambda endpoint: login)
    monkeypatch.setattr(_exponential_backoff.ExponentialBackoff, "_calculate_jitter", lambda self: 0)
    with pytest.raises(RemoteError, match=refusal["error"]) as caught:
        read(store, "k")
    assert caught.type is expected and "my-secret" not in str(caught.value)


def test_missing_credentials_say_how_to_log_in(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(RemoteError, match=r"absent\.json.*gcloud auth") as caught:
        sdk.Login().client("Cloud Storage", lambda: sdk.credentials(None))
    assert caught.type is RemoteError


@pytest.mark.parametrize("root", ["bucket/runs", "s3://bucket", "gs://", "gs://Bucket", "gs://bucket/a/../b"])
def test_a_root_that_is_no_bucket_is_refused(lab, storage, root):
    with pytest.raises(ConfigError, match="gs://bucket/prefix"):
        lab.load_machine(remote_root=root)


@pytest.mark.parametrize("fault", ["cut", "lost", 403, 429, 503])
def test_the_jobs_client_tells_absence_from_failure_and_leaves_no_half_file(store, storage, tmp_path, fault):
    store.create_object("k", b"the whole of it")
    (tmp_path / "file").write_text("old")
    assert shell(store, tmp_path, "store_get absent file").returncode == 1
    storage.fail(".", fault, times=1)
    failed = shell(store, tmp_path, "store_get k file")
    assert failed.returncode == 2 and failed.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
    storage.fail(".", "lost" if fault == "cut" else fault, times=2)
    assert shell(store, tmp_path, "store_put file a; echo $?; store_create file b; echo $?").stdout == "2\n2\n"
    assert shell(store, tmp_path, "store_get k file && cat file").stdout == "the whole of it"


def test_an_explicit_endpoint_leaves_the_metadata_server_out_of_the_script(lab, store, storage, monkeypatch):
    assert "metadata" not in store.client_script()
    del lab.machine["remote_profile"]["storage_endpoint"]
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.url)
    script = lab.load_machine().context.client_script()
    assert storage.url in script and "metadata" not in script


@pytest.fixture
def without_endpoint(lab, storage, tmp_path, monkeypatch):
    """Runs the script for the real service where the only `curl` is a mock that opens no socket."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    del lab.machine["remote_profile"]["storage_endpoint"]
    script = lab.load_machine().context.client_script().replace("/sys/class/dmi/id/product_name", "maker")
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("grep", "cat", "env"):
        (programs / name).symlink_to(shutil.which(name))
    reply = json.dumps({"access_token": TOKEN, "expires_in": 3599, "token_type": "Bearer"})
    (programs / "curl").write_text(
        '#!/bin/sh\necho "$*" >>arguments; env >>environment\n'
        f"cat >input; if grep -q Metadata-Flavor input; then echo '{reply}'; fi; printf 200\n"
    )
    (programs / "curl").chmod(0o755)

    def run(maker, interpreter="sh"):
        (tmp_path / "maker").write_text(maker)
        command = [shutil.which(interpreter), "-c", f"{script}\nset -xa; store_put maker run/key"]
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(programs)}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("interpreter", ["sh", "bash"])
def test_the_token_reaches_curl_on_its_input_and_nowhere_else(without_endpoint, tmp_path, interpreter):
    done = without_endpoint("Google Compute Engine\n", interpreter)
    assert done.returncode == 0
    given = (tmp_path / "input").read_text().splitlines()
    assert f'header="Authorization:Bearer {TOKEN}"' in given
    assert 'url="https://storage.googleapis.com/test-bucket/my%20runs/%C3%A9/run/key"' in given
    arguments = (tmp_path / "arguments").read_text()
    assert TOKEN not in arguments + (tmp_path / "environment").read_text() + done.stdout + done.stderr


def test_only_a_google_vm_asks_for_a_token(without_endpoint, tmp_path):
    done = without_endpoint("ThinkPad\n")
    assert done.returncode == 2 and "not a Google Cloud VM" in done.stderr
    assert not (tmp_path / "arguments").exists()
