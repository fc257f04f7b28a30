"""S3Context and the object-store base: the driver's side, and the client that jobs use."""

import contextlib
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tracemalloc
from urllib.parse import urlencode

import pytest

from dispatcher import Machine, Task
from dispatcher.contexts import archive
from dispatcher.errors import ConfigError, FileError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.model import Run
from tests.backends.aws import configure
from tests.standins.s3_front import Front
from tests.support import s3
from tests.support.answering import server
from tests.support.waiting import until

pytestmark = pytest.mark.cloud

MIB = 1 << 20


@pytest.fixture
def aws(lab):
    with configure(lab, "AWSBatch", "S3"):
        yield lab


def context_of(root, **profile):
    return Machine("AWSBatch", "S3", remote_root=root, remote_profile=profile).context


@pytest.fixture
def store():
    with s3.bucket() as bucket:
        yield context_of(f"s3://{bucket}/it's é+%/runs/", endpoint_url=s3.endpoint())


def in_job(store, folder, text, variables=s3.KEYS, shell="sh"):
    environment = {"PATH": "/usr/bin:/bin", "DISPATCHER_SCRATCH": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    command = [shutil.which(shell), "-c", f"{store.client_script()}\n{text}"]
    return subprocess.run(command, cwd=folder, env={**environment, **variables}, capture_output=True, text=True)


@pytest.mark.parametrize("root", ["/scratch", "s3://", "gs://bucket/x", "s3://bucket/a/../b"])
def test_remote_root_must_name_a_bucket(root):
    with pytest.raises(ConfigError, match="needs s3://bucket/prefix"):
        context_of(root)


@pytest.mark.parametrize("url", ["localhost:9000", {"sqs": "http://127.0.0.1"}, "http://me:hunter2@127.0.0.1"])
def test_a_bad_endpoint_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="endpoint_url") as caught:
        context_of("s3://bucket", endpoint_url=url)
    assert "hunter2" not in str(caught.value)


def test_loading_a_config_imports_no_sdk_and_a_missing_one_gives_the_install_command():
    text = """if True:
        import sys, dispatcher
        sys.modules["boto3"] = sys.modules["botocore"] = None
        for kind in ("AWSBatch", "SageMakerQueue"):
            machine = dispatcher.Machine(kind, "S3", remote_root="s3://bucket")
        print("loaded")
        machine.list_jobs("queue")
    """
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
    assert done.stdout == "loaded\n" and "pip install 'resumable-dispatcher[aws]'" in done.stderr


@pytest.mark.parametrize(
    ("bucket", "place"),
    [
        ("plain", "_s3_host=plain.s3.eu-west-1.amazonaws.com _s3_path=/a%20b/"),
        ("with.dots", "_s3_host=s3.eu-west-1.amazonaws.com _s3_path=/with.dots/a%20b/"),
    ],
)
def test_jobs_are_given_the_buckets_address_and_no_secret(bucket, place):
    text = context_of(f"s3://{bucket}/a b", region="eu-west-1").client_script()
    assert text.startswith(f"_s3_scheme=https {place} _s3_region=eu-west-1 ") and "testing" not in text


def test_control_files_are_read_from_an_offset_and_created_once(store, tmp_path):
    run, names = Run("r", tmp_path), [f"events/{i}" for i in range(6)]
    store.write(run, {**dict.fromkeys(names, b"0123"), "events/empty": b""})
    for chosen in (names[:2], names):  # Asked for one by one, and through a listing.
        for offset, rest in ((0, b"0123"), (3, b"3"), (4, b""), (9, b""), (-2, b"23"), (-9, b"0123")):
            assert store.read(run, dict.fromkeys([*chosen, "events/none"], offset)) == dict.fromkeys(chosen, rest)
    assert store.read(run, {"events/empty": 0}) == {"events/empty": b""}
    assert store.create(run, ["events/0", "claims/new"], b"x") == {"events/0": b"0123", "claims/new": b"x"}


def test_more_keys_than_a_page_holds_are_listed_and_removed(store, tmp_path):
    run = Run("r", tmp_path)
    store.write(run, {f"tags/{i}": b"" for i in range(1003)})
    assert len(store.names(run, "tags")) == 1003
    store.remove(run)
    assert s3.objects(store.bucket) == {}


def test_a_large_object_goes_both_ways_in_constant_memory(store):
    s3.need_minio()  # moto would keep it in this process.
    block = random.Random(0).randbytes(MIB)
    store.put_object("warm", io.BytesIO(bytes(8 * MIB)))
    tracemalloc.start()
    try:
        store.put_object("large", archive.reader(bytes([i]) + block[1:] for i in range(130)))
        stream = archive.reader(store.get_object("large"))
        assert all(stream.read(MIB) == bytes([i]) + block[1:] for i in range(130)) and not stream.read()
        assert tracemalloc.get_traced_memory()[1] < 50 * MIB
    finally:
        tracemalloc.stop()


def test_an_upload_whose_source_fails_leaves_nothing(store):
    def blocks():
        yield bytes(20 * MIB)
        raise FileError("it changed")

    with pytest.raises(FileError):
        store.put_object("large", archive.reader(blocks()))
    assert s3.objects(store.bucket) == {}
    assert not s3.client().list_multipart_uploads(Bucket=store.bucket, Prefix=store.prefix + "large").get("Uploads")


def test_a_missing_bucket_and_a_wrong_key_are_permanent(store, monkeypatch):
    s3.need_minio()
    with pytest.raises(RemoteError, match=r"s3://nowhere.*NoSuchBucket") as missing:
        context_of("s3://nowhere", endpoint_url=s3.endpoint()).get_object("a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    with pytest.raises(RemoteError, match="SignatureDoesNotMatch") as wrong:
        store.get_object("a")
    assert not isinstance(missing.value, TryLaterError) and not isinstance(wrong.value, TryLaterError)


def test_an_object_too_large_for_ten_thousand_small_parts_gets_larger_ones(store):
    store.put_sized("a", archive.reader([bytes(20 * MIB)]), 100_000 * MIB)
    assert s3.client().head_object(Bucket=store.bucket, Key=store.prefix + "a")["ETag"].endswith('-2"')


def test_passing_faults_are_classed_even_in_the_middle_of_a_stream(monkeypatch):
    monkeypatch.setattr("dispatcher.contexts.aws.ATTEMPTS", 2)
    with server(lambda request: (200, "half", ("Content-Length", 8))) as url, pytest.raises(UnknownOutcomeError):
        list(context_of("s3://bucket", endpoint_url=url).get_object("a"))
    slow = "<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
    with server(lambda request: (503, slow)) as url, pytest.raises(TryLaterError, match="Reduce your"):
        context_of("s3://bucket", endpoint_url=url).get_object("a")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(TryLaterError) as caught:
            context_of("s3://bucket", endpoint_url=f"http://127.0.0.1:{closed.getsockname()[1]}").get_object("a")
        assert not isinstance(caught.value, UnknownOutcomeError)


def test_a_stream_that_breaks_goes_on_in_the_same_version():
    asked = []

    def answer(request):
        asked.append((request.headers["Range"], request.headers["If-Match"]))
        return (
            (200, "x" * MIB + "lost", ("Content-Length", MIB + 8), ("ETag", "v1")) if len(asked) == 1 else (206, "rest")
        )

    with server(answer) as url:
        assert b"".join(context_of("s3://bucket", endpoint_url=url).get_object("a")).lstrip(b"x").endswith(b"rest")
    assert asked[0] == (None, None) and asked[1] in [(f"bytes={MIB + got}-", "v1") for got in (0, 4)]


def test_only_the_objects_that_fail_are_sent_or_fetched_again(tmp_path):
    count = int(os.environ.get("OBJECTS", 300))
    with s3.bucket() as bucket, contextlib.closing(Front(noise=5 / count)) as front:
        store, run = context_of(f"s3://{bucket}", endpoint_url=front.url), Run("r", tmp_path)
        files = {f"tags/{i}": b"%d" % i for i in range(count)}
        store.write(run, files)
        print(f"{count} objects were sent with {front.failures} repeats")
        assert store.read(run, dict.fromkeys(files, 0)) == files
        assert sum(front.requests.values()) - len(front.requests) == front.failures > 0


def test_a_copy_leaves_out_tags_which_would_take_further_permissions(store):
    store.put_object("a", io.BytesIO(b"content"))
    store._call("put_object_tagging", Key=f"{store.prefix}a", Tagging={"TagSet": [{"Key": "scan", "Value": "clean"}]})
    assert store.copy_object("a", "b")
    assert b"".join(store.get_object("b")) == b"content"
    assert store._call("get_object_tagging", Key=f"{store.prefix}b")["TagSet"] == []


@pytest.mark.parametrize(("method", "action"), [("HEAD", "s3:GetObject"), ("PUT", "s3:PutObject")])
def test_a_copy_that_is_denied_names_the_permission(method, action):
    def answer(request):
        if request.command != method:
            return 200, "", ("ETag", '"v1"')
        return 403, "" if method == "HEAD" else "<Error><Code>AccessDenied</Code></Error>"

    with server(answer) as url, pytest.raises(RemoteError, match=f"takes the permission {action}"):
        context_of("s3://bucket", endpoint_url=url).copy_object("a", "b")


def test_a_key_that_could_not_be_deleted_is_an_error():
    body = "<DeleteResult><Error><Key>a</Key><Code>AccessDenied</Code><Message>Denied</Message></Error></DeleteResult>"
    with server(lambda request: (200, body)) as url, pytest.raises(RemoteError, match="s3://bucket/a: Denied"):
        context_of("s3://bucket", endpoint_url=url).delete_objects(["a"])


def test_a_bucket_in_another_region_is_refused_before_a_job_would_fail_on_it(tmp_path):
    reply = (200, "<ListBucketResult/>", ("x-amz-bucket-region", "eu-west-1"))
    with server(lambda request: reply) as url, pytest.raises(RemoteError, match="is in eu-west-1, not us-east-1"):
        context_of("s3://bucket", endpoint_url=url).prepare(Run("r", tmp_path), b"")


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_jobs_client_tells_absent_and_present_from_failure(store, tmp_path, shell):
    text = """
        echo one >a; echo two >b; : >empty
        store_get key got; echo $?; [ ! -e got ] || echo junk
        store_create a key; echo $?; store_create b key; echo $?; store_get key got; cat got
        store_put b key; echo $?; store_put empty none; store_get none got; echo $?; cat got
    """
    done = in_job(store, tmp_path, text, shell=shell)
    assert (done.stdout.split(), done.stderr) == (["1", "0", "1", "one", "0", "0"], "")
    assert b"".join(store.get_object("key")) == b"two\n"


def test_the_jobs_client_sends_a_large_file_in_parts(store, tmp_path):
    store.job_part_mib = 5
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(11 * MIB))
    done = in_job(store, tmp_path, "store_put large key")
    assert (done.returncode, done.stderr) == (0, "")
    assert s3.client().head_object(Bucket=store.bucket, Key=store.prefix + "key")["ETag"].endswith('-3"')
    assert b"".join(store.get_object("key")) == content


def test_the_jobs_client_reports_a_refusal_a_broken_transfer_and_a_lack_of_credentials(store, tmp_path):
    s3.need_minio()
    done = in_job(store, tmp_path, "store_get key got", {**s3.KEYS, "AWS_SECRET_ACCESS_KEY": "mistaken"})
    assert done.returncode == 2 and "403 <Code>SignatureDoesNotMatch" in done.stderr
    done = in_job(store, tmp_path, "store_get key got", {})
    assert done.returncode == 2 and "no AWS credentials" in done.stderr
    with server(lambda request: (200, "half", ("Content-Length", 8))) as url:
        assert in_job(context_of("s3://bucket", endpoint_url=url), tmp_path, "store_get key got").returncode == 2
    assert not (tmp_path / "got").exists()


@pytest.mark.parametrize("source", ["container", "instance", "web identity"])
@pytest.mark.parametrize("client", ["curl", "python3"])
def test_the_jobs_client_takes_a_roles_credentials_and_puts_none_on_a_command_line(store, tmp_path, source, client):
    s3.need_minio()
    role = s3.client("sts").assume_role(RoleArn="arn:aws:iam::123456789012:role/job", RoleSessionName="job")
    key, secret, token = (role["Credentials"][name] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken"))
    body = json.dumps({"AccessKeyId": key, "SecretAccessKey": secret, "Token": token}, indent=1).replace("/", "\\/")
    roles = "/latest/meta-data/iam/security-credentials/"
    assume = {"Action": "AssumeRoleWithWebIdentity", "Version": "2011-06-15", "RoleSessionName": "dispatcher"}
    assume.update(RoleArn="arn:aws:iam::123456789012:role/job", WebIdentityToken="let-me-in")
    as_xml = "".join(f"  <{name}>{value}</{name}>\n" for name, value in role["Credentials"].items())
    replies = {
        ("GET", "/role", "let-me-in"): body,
        ("PUT", "/latest/api/token", None): "let-me-in",
        ("GET", roles, "let-me-in"): "job",
        ("GET", roles + "job", "let-me-in"): body,
        ("GET", f"/?{urlencode(assume, safe=':/')}", None): f"<Credentials>\n{as_xml}</Credentials>",
    }

    def answer(request):
        proof = request.headers["Authorization"] or request.headers["X-aws-ec2-metadata-token"]
        reply = replies.get((request.command, request.path, proof))
        return (200, reply) if reply else (401, "")

    (spies := tmp_path / "bin").mkdir()
    for name in (client, "sh", "sha256sum", "od", "tr", "grep", "cat", "date", "mktemp", "mv", "wc"):
        real = sys.executable if name == "python3" else shutil.which(name)
        (spies / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/seen\nexec {real} "$@"')
        (spies / name).chmod(0o755)
    (tmp_path / "proof").write_text("let-me-in")
    with server(answer) as url:
        variables = {
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/role",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "proof",
            },
            "instance": {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "AWS_EC2_METADATA_DISABLED": "false"},
            "web identity": {
                "AWS_ENDPOINT_URL_STS": url,
                "AWS_ROLE_ARN": assume["RoleArn"],
                "AWS_WEB_IDENTITY_TOKEN_FILE": "proof",
            },
        }[source]
        done = in_job(store, tmp_path, "echo 1 >a; store_put a key", {**variables, "PATH": str(spies)})
    assert (done.returncode, done.stderr) == (0, "")
    assert b"".join(store.get_object("key")) == b"1\n"
    seen = (tmp_path / "seen").read_text()
    assert client in seen and not any(each in seen for each in (secret, token, "let-me-in", "Signature"))


def test_the_users_set_up_neither_breaks_the_store_nor_shows_its_credentials(aws):
    resources = {
        "envs": {"AWS_ACCESS_KEY_ID": "mine", "AWS_SESSION_TOKEN": "mine"},
        "prepend_script": ['rm "$DISPATCHER_SCRATCH/s3"', "set -aefux -o pipefail", "IFS=: PATH=/nowhere"],
    }
    aws.run([Task('echo "$AWS_ACCESS_KEY_ID" >out', "t", [], ["o*"])], resources, {"retry_count": 0})
    assert aws.read("t/out") == "mine\n"
    until(lambda: not aws.batch.running())
    (log,) = (each.read_text() for each in aws.batch.streams.values())
    assert "+ _dp_run_tasks" in log and "testing123" not in log and "Signature=" not in log


def test_one_large_input_linked_into_many_folders_is_sent_once(aws):
    model = aws.write("model", random.Random(0).randbytes(2 * MIB))
    tasks = [Task("cksum <model >out", f"t{i}", ["in", "model"], ["out"]) for i in range(4)]
    for i in range(4):
        os.symlink(model, aws.write(f"t{i}/in", str(i)).with_name("model"))
    submission, sent = aws.submission(tasks, {"group_size": 2}), []
    put = submission.machine.context.put_sized
    submission.machine.context.put_sized = lambda key, *rest: sent.append(key) or put(key, *rest)
    submission.run_submission(check_interval=aws.check_interval, clean=False)
    sizes = s3.objects(aws.bucket, "runs/")
    assert 2 * MIB < sum(sizes[f"runs/{key}"] for key in sent) < 3 * MIB
    expected = subprocess.run(["cksum"], input=model.read_bytes(), capture_output=True).stdout.decode()
    assert [aws.read(f"t{i}/out") for i in range(4)] == [expected] * 4


def test_an_output_that_is_a_link_to_a_file_that_stays_behind_comes_home(aws):
    aws.run([Task("mkdir d; echo 1 >d/a.tmp; ln -s a.tmp d/b.dat; ln d/a.tmp d/c.dat", "t", [], ["d/**/*.dat"])])
    assert {path.name: path.read_text() for path in (aws.work / "t/d").iterdir()} == {"b.dat": "1\n", "c.dat": "1\n"}


def test_the_success_file_is_in_the_store_and_cleaning_takes_only_the_runs_keys(aws):
    s3.client().put_object(Bucket=aws.bucket, Key="runs/_SUCCESS", Body=b"stale")
    tasks, more = aws.tasks(1, aws.gate()), {"success_file": "_SUCCESS"}
    aws.run(tasks, submission=more, exit_on_submit=True)
    assert "runs/_SUCCESS" not in s3.objects(aws.bucket)
    others = {"elsewhere", "runs/notes", f"runs/{aws.run_id}.bak/manifest.json"}
    for key in others:
        s3.client().put_object(Bucket=aws.bucket, Key=key, Body=b"")
    aws.open()
    aws.run(tasks, submission=more)
    until(lambda: not aws.batch.running())
    assert set(s3.objects(aws.bucket)) == {*others, "runs/_SUCCESS"}


def test_a_job_that_is_stopped_after_its_run_was_cleaned_stores_nothing(aws):
    aws.run(aws.tasks(1, aws.gate()), exit_on_submit=True)
    run = Run(aws.run_id, aws.work)
    context = aws.load_machine().context
    until(lambda: any(b" start " in text for text in context.read(run, dict.fromkeys(events(aws), 0)).values()))
    context.remove(run)
    aws.batch.end(*aws.batch.running(), "by hand", warning=True)
    until(lambda: not aws.batch.running())
    assert s3.objects(aws.bucket) == {}


def events(lab):
    return [f"events/{name}" for name in lab.state.jobs]
