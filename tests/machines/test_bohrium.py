"""Bohrium and OpenAPI: descriptions, lost replies, credentials and endings."""

import json
import logging
import re
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dispatcher import ConfigError, Machine, RemoteError, Resources, Task, TasksFailedError
from dispatcher.errors import TryLaterError, UnknownOutcomeError
from dispatcher.machines import bohrium
from dispatcher.model import JobRef, Presence, Run
from tests.backends.bohrium import IMAGE, NODE, PROFILES, serving
from tests.standins import bohrium as standin
from tests.standins.bohrium import Reply, answer, catch_all, refusal
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
both = pytest.mark.parametrize("flavour", ["Bohrium", "OpenAPI"])
by_key = pytest.mark.parametrize("flavour", ["OpenAPI"])
DETAIL = r"GET \S+/job/\d+ "


@pytest.fixture
def flavour():
    return "Bohrium"


@pytest.fixture
def platform(lab, flavour, monkeypatch):
    monkeypatch.setattr("dispatcher.engine.outage.FIRST_PAUSE", 0.05)
    monkeypatch.setattr("dispatcher.contexts.retrying.PAUSES", (0.01,) * 3)
    with serving(lab, flavour) as made:
        yield made


def describe(lab, **more):
    profile = lab.machine["remote_profile"]
    profile["input_data"] = {**profile.get("input_data", {}), **more}


def follow_advice(error, line, job_id=""):
    (command,) = re.findall(f"{line}: +(.*)", str(error))
    subprocess.run(command.replace("JOB_ID", str(job_id)), shell=True, check=True)


# Configuration.


@pytest.mark.parametrize("name", ["Bohrium", "Lebesgue", "DpCloudServer", "dpcloudserver"])
def test_each_alias_loads_with_every_profile_key(name, caplog):
    profile = {"phone": 13800000000, "password": "x", "project_id": "7", "input_data": {"grouped": True}}
    profile.update(retry_count=None, ignore_exit_code=True, keep_backup=False)
    machine = Machine.load_from_dict({"batch_type": name, "context_type": f"{name}Context", "remote_profile": profile})
    assert (type(machine), machine.context.project, caplog.text) == (bohrium.Bohrium, 7, "")
    assert Machine.load_from_dict(machine.serialize()).serialize() == machine.serialize()


@both
def test_loading_imports_no_http_library(flavour):
    config = {"batch_type": flavour, "context_type": flavour, "remote_profile": PROFILES[flavour]}
    code = f"import sys, dispatcher; dispatcher.Machine(**{config}); print({{'oss2', 'requests'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("machine", "context", "said"),
    [
        ("Bohrium", "LazyLocal", "needs context_type BohriumContext"),
        ("Bohrium", "OpenAPI", "needs context_type BohriumContext"),
        ("Shell", "OpenAPI", "not OpenAPIContext"),
        ("Bohrium", "Bohrium", "program_id: is required"),
    ],
)
def test_a_config_that_cannot_work_is_refused(machine, context, said):
    with pytest.raises(ConfigError, match=said):
        Machine(machine, context)


def test_the_example_runs(lab, platform, monkeypatch):
    folder = Path(__file__).parents[2] / "examples" / "bohrium"
    lab.machine, lab.resources = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("machine", "resources")
    )
    lab.machine["remote_profile"].update(email=standin.EMAIL, program_id=standin.PROJECT)
    monkeypatch.setenv("BOHRIUM_PASSWORD", standin.PASSWORD)
    lab.run(lab.tasks(9))
    assert (lab.read("t8/out"), len(platform.started)) == ("t8", 2)
    assert not (lab.work / "backup").exists()


def test_input_data_reaches_the_platform_as_it_is_at_the_submit(lab, platform):
    describe(lab, job_name="fp", job_type="indicate", log_file="t*/log", disk_size=100, on_demand=0, _note="x")
    submission = lab.submission(lab.tasks(1))
    submission.machine.input_data["image_name"] = "changed"
    submission.run_submission(check_interval=lab.check_interval)
    (job,) = platform.started
    wanted = {"jobType": "indicate", "diskSize": 100, "onDemand": 0, "imageName": "changed", "maxRescheduleTimes": 0}
    assert wanted.items() <= job.body.items()
    assert job.body["logFiles"] == ["STDOUTERR", "t0/log", "t*/log"]
    assert job.name.startswith("fp-") and "Note" not in job.body
    assert (job.folder / "t0" / "log").exists()


@pytest.mark.parametrize(("given", "sent"), [("sync_files", ["*"]), ("*/restart", ["*/restart"])])
def test_the_platforms_own_checkpoint_files_go_as_a_list(lab, platform, given, sent):
    describe(lab, checkpoint_files=given)
    lab.run(lab.tasks(1))
    assert platform.started[0].body["checkpointFiles"] == sent


@by_key
@pytest.mark.parametrize(("prefix", "sandbox"), [("BOHRIUM_", "1"), ("", "true")])
def test_access_keys_and_the_sandbox_come_from_the_environment(lab, platform, monkeypatch, prefix, sandbox):
    profile = lab.machine["remote_profile"]
    for key in ("access_key", "app_key", "project_id"):
        monkeypatch.setenv(key.upper(), "outranked")
        monkeypatch.setenv(prefix + key.upper(), str(profile.pop(key)))
    monkeypatch.setenv("BOHRIUM_USE_SANDBOX", sandbox)
    profile.update(real_user_id=5, session_id="s")
    lab.run(lab.tasks(1))
    (request,) = platform.seen("/sandbox/job/add")
    wanted = {"realUserId": 5, "sessionId": "s", "imageName": IMAGE, "scassType": NODE, "platform": "ali"}
    assert wanted.items() <= request.json.items()
    assert request.headers["x-app-key"] == standin.APP_KEY


@both
@pytest.mark.parametrize(("grouped", "groups"), [(True, 1), (False, 3)])
def test_jobs_share_a_group_across_drivers(lab, platform, grouped, groups):
    describe(lab, grouped=grouped)
    platform.holding = True
    lab.run(lab.tasks(2), exit_on_submit=True)
    platform.release()
    lab.run(lab.tasks(3))
    assert len({job.group for job in platform.started}) == groups


def test_a_group_is_asked_about_in_bulk_and_page_by_page(lab, platform, monkeypatch):
    monkeypatch.setattr(standin, "LARGEST_PAGE", 3)
    platform.holding = True
    lab.run(lab.tasks(5), exit_on_submit=True)
    platform.requests.clear()
    assert len(lab.live_jobs()) == 5
    assert (len(platform.seen("job/list")), len(platform.seen(DETAIL))) == (2, 0)
    platform.inject("job/list", answer(Reply(404)), 999)
    assert lab.record.cancel() == 5
    assert {job.status for job in platform.started} == {standin.STOPPED}


# Submitting once.


@both
@pytest.mark.parametrize("fault", [standin.lose_reply, standin.cut_reply])
def test_a_job_whose_reply_was_lost_is_adopted_though_it_is_listed_late(lab, platform, fault):
    platform.inject("job/add", fault, 2)
    platform.late_listings = 2
    lab.run(lab.tasks(2), machine={"filesystem_grace": 60})
    assert lab.ran() == {"t0": 1, "t1": 1}
    assert len(platform.seen("job/add")) == 2


def test_a_request_that_never_arrived_is_made_again_after_the_grace(lab, platform):
    platform.inject("job/add", standin.lose_request)
    lab.run(lab.tasks(1))
    assert (lab.ran(), len(platform.started)) == ({"t0": 1}, 1)
    assert len(platform.seen("job/list")) > 1


@pytest.mark.parametrize(
    "listing",
    [refusal("2103", "no permission"), standin.ok({"total": 1, "items": [{"id": 1, "status": 1}]})],
    ids=["refused", "nameless"],
)
def test_without_a_usable_listing_the_user_is_asked_and_can_name_the_job(lab, platform, listing):
    platform.inject("job/add", standin.lose_reply)
    platform.inject("job/list", answer(listing), 999)
    for _ in range(2):
        with pytest.raises(RemoteError, match="cannot tell whether Bohrium started") as caught:
            lab.run(lab.tasks(1))
    (job,) = platform.started
    assert f"ends in {job.name}" in str(caught.value)
    follow_advice(caught.value, "if it is there", job.id)
    lab.run(lab.tasks(1))
    assert (lab.ran(), lab.read("t0/out")) == ({"t0": 1}, "t0")


@pytest.mark.parametrize(("given", "said"), [(1001, "job 1001 is another one"), (7, "no data")])
def test_a_wrong_id_from_the_user_is_not_adopted(lab, platform, given, said):
    platform.holding = True
    lab.run(lab.tasks(1), exit_on_submit=True)
    platform.inject("job/add", standin.lose_reply)
    platform.inject("job/list", answer(refusal("2103", "no permission")), 999)
    with pytest.raises(RemoteError, match="cannot tell") as caught:
        lab.run(lab.tasks(2))
    follow_advice(caught.value, "if it is there", given)
    platform.release()
    with pytest.raises(RemoteError, match=said):
        lab.run(lab.tasks(2))
    assert len(platform.started) == 2


@by_key
def test_a_job_whose_id_equals_the_reserved_one_is_not_taken_for_ours(lab, platform):
    lab.run(lab.tasks(1))
    platform.inject("job/add", standin.lose_reply)
    lab.run(lab.tasks(2))
    assert platform.seen("job/add")[1].json["jobId"] == platform.started[0].id
    assert lab.ran() == {"t0": 1, "t1": 1}


@by_key
def test_a_reserved_id_that_leads_to_our_job_needs_no_listing(lab, platform):
    platform.reserved_ids = iter([1001])
    platform.inject("job/add", standin.lose_reply)
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1} and not platform.seen("job/list")


@by_key
def test_a_reserved_id_that_leads_to_a_strangers_job_does_not_end_the_search(lab, platform):
    platform.inject("job/add", standin.lose_reply)
    platform.inject("job/1000", answer(refusal("2103", "no permission")), 999)
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1} and platform.seen("job/1000")


@by_key
def test_an_id_that_is_only_reserved_is_neither_adopted_nor_submitted_again_unasked(lab, platform):
    platform.inject("job/add", standin.lose_request)
    with pytest.raises(RemoteError, match="shows no sign of having started") as caught:
        lab.run(lab.tasks(1))
    assert len(platform.seen("job/add")) == 1
    follow_advice(caught.value, "if it is not")
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1}


@both
def test_throttling_and_server_faults_are_waited_out(lab, platform):
    for route in ("login", "sts_token", "job/create", "PUT", "upload/binary", "job/add", DETAIL, "out.zip"):
        platform.inject(route, standin.throttle)
    platform.inject("job/add", answer(refusal("2200", "Too many requests")))
    for reply in (refusal("2000", "database"), Reply(502, b"<html>"), Reply(200, b"<html>"), standin.ok({})):
        platform.inject(DETAIL, answer(reply))
    lab.run(lab.tasks(1), machine={"retry_count": 0})
    assert (lab.ran(), len(platform.started)) == ({"t0": 1}, 1)


VAGUE = [catch_all("system error"), Reply(403, b"<html>Forbidden</html>"), Reply(404, b"404 page not found")]


@both
@pytest.mark.parametrize("reply", VAGUE, ids=["catch-all", "403", "404"])
def test_a_vague_refusal_of_any_request_is_tried_again_and_of_a_jobs_state_is_waited_out(lab, platform, reply):
    for route in ("login", "sts_token", "job/create", "upload/binary"):
        platform.inject(route, answer(reply))
    platform.inject("job/add", answer(reply), reply.status != 200)
    platform.inject(DETAIL, answer(reply), 20)
    lab.run(lab.tasks(1), machine={"retry_count": 0})
    assert (lab.ran(), len(platform.started)) == ({"t0": 1}, 1)


@pytest.mark.parametrize("ticket", [False, True])
def test_a_platform_that_refuses_everything_for_a_while_is_not_taken_to_refuse_the_credentials(
    lab, platform, monkeypatch, ticket
):
    if ticket:
        monkeypatch.setenv("BOHR_TICKET", platform.issue("ticket"))
        del lab.machine["remote_profile"]["password"]
    platform.inject(DETAIL, lambda request, serve: platform.inject("", answer(VAGUE[0]), 30) or serve())
    lab.run(lab.tasks(1), machine={"retry_count": 0})
    assert lab.ran() == {"t0": 1}


def test_the_catch_all_code_repeats_neither_a_submit_nor_a_wrong_password(lab, platform):
    for route, words in (("login", "wrong password"), ("job/add", "balance is not enough")):
        platform.inject(route, answer(catch_all(words)))
        with pytest.raises(RemoteError, match=words):
            lab.run(lab.tasks(1))
        assert len(platform.seen(route)) == 1


def test_a_submit_that_timed_out_inside_the_platform_is_looked_for(lab, platform):
    platform.inject("job/add", lambda request, serve: serve() and catch_all("context deadline exceeded"))
    lab.run(lab.tasks(1))
    assert (lab.ran(), len(platform.started)) == ({"t0": 1}, 1)


@both
def test_a_refusal_with_http_200_stops_the_run_with_the_platforms_words(lab, platform):
    describe(lab, scass_type="", machine_type="")
    with pytest.raises(RemoteError, match="scassType is required"):
        lab.run(lab.tasks(1))
    assert len(platform.seen("job/add")) == 1
    describe(lab, scass_type=NODE)
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1}


@by_key
def test_a_refused_connection_is_no_unknown_outcome(lab, platform):
    machine = lab.load_machine()
    platform.close()
    with pytest.raises(TryLaterError, match="Connection refused") as caught:
        machine.exit_code(1)
    assert not isinstance(caught.value, UnknownOutcomeError)
    assert "accessKey" not in "".join(traceback.format_exception(caught.value))


# Credentials.


def expiring(platform, *kinds):
    def fault(request, serve):
        platform.expire(*kinds)
        return serve()

    return fault


@pytest.mark.parametrize("code", ["2100", "2103", "2300"])
def test_a_token_that_expires_mid_run_is_renewed_whatever_the_code(lab, platform, code):
    platform.bad_token_code = code
    for route in ("job/add", DETAIL):
        platform.inject(route, expiring(platform, "jwt"))
    platform.inject("out.zip", expiring(platform, "url"))
    lab.run(lab.tasks(1))
    assert (lab.ran(), len(platform.started), len(platform.seen("login"))) == ({"t0": 1}, 1, 3)


def test_a_submit_that_may_have_worked_is_not_repeated_with_the_new_login(lab, platform):
    def fault(request, serve):
        serve()
        platform.expire("jwt")
        return refusal("2000", "database")

    platform.bad_token_code = "2000"
    platform.inject("job/add", fault)
    lab.run(lab.tasks(1), machine={"outage_timeout": 5})
    assert (lab.ran(), len(platform.seen("job/add"))) == ({"t0": 1}, 1)


def test_a_ticket_replaces_the_login_until_it_expires(lab, platform, monkeypatch):
    monkeypatch.setenv("BOHR_TICKET", platform.issue("ticket"))
    password = lab.machine["remote_profile"].pop("password")
    platform.holding = True
    lab.run(lab.tasks(1), exit_on_submit=True)
    platform.release()
    platform.expire("ticket")
    with pytest.raises(RemoteError, match="BOHR_TICKET was refused") as caught:
        lab.run(lab.tasks(1))
    assert not platform.seen("login") and "touch" not in str(caught.value)
    lab.machine["remote_profile"]["password"] = password
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1}


@pytest.mark.parametrize(("flavour", "key"), [("Bohrium", "password"), ("OpenAPI", "access_key")])
def test_wrong_or_missing_credentials_fail_at_once_and_are_not_quoted(lab, platform, key):
    lab.machine["remote_profile"][key] = "not the right one"
    with pytest.raises(RemoteError, match="refused the") as caught:
        lab.run(lab.tasks(1), machine={"outage_timeout": 2})
    assert "right one" not in "".join(traceback.format_exception(caught.value))
    del lab.machine["remote_profile"][key]
    with pytest.raises(ConfigError, match=f"needs .*{key}"):
        lab.run(lab.tasks(1))
    assert len(platform.requests) == 1


@pytest.mark.parametrize(("flavour", "ticket"), [("Bohrium", False), ("Bohrium", True), ("OpenAPI", False)])
def test_no_secret_reaches_a_record_a_log_an_error_or_a_job(lab, platform, caplog, monkeypatch, ticket):
    def echo(request, serve):
        return refusal("2000", f"cannot serve {request.query} {request.headers.items()}")

    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "oss2")
    if ticket:
        monkeypatch.setenv("BOHR_TICKET", platform.issue("ticket"))
    platform.inject("PUT|upload/binary", expiring(platform, "sts", "store"))
    for route in ("PUT|upload/binary", "job/add", DETAIL, "out.zip"):
        platform.inject(route, standin.lose_reply)
    platform.inject(DETAIL, echo)
    platform.inject("out.zip", standin.lose_reply, 999)
    with pytest.raises(RemoteError, match="gave up") as caught:
        lab.run(lab.tasks(1, "env"), machine={"outage_timeout": 2})
    platform.mend()
    done = lab.run(lab.tasks(1, "env"), clean=False)
    files = [path.read_bytes().decode("latin-1") for path in lab.root.rglob("*") if path.is_file()]
    text = "".join([*traceback.format_exception(caught.value), caplog.text, repr(done.machine), *files])
    assert "HTTP/1.1" in caplog.text and "out.zip" in str(caught.value)
    assert [secret for secret in (*platform.secrets, "Zx81") if secret in text] == []


# Endings.


@both
@pytest.mark.parametrize(("keep_files", "runs"), [(True, 1), (False, 2)])
def test_a_spot_reclaim_spends_no_retry_and_keeps_what_came_back(lab, platform, keep_files, runs):
    tasks = [lab.task("done"), lab.task("cut", lab.gate())]
    lab.run(tasks, {"group_size": 0}, exit_on_submit=True)
    lab.wait_for("cut")
    platform.reclaim(platform.started[0], keep_files)
    until(lambda: platform.started[0].status == standin.FAILED)
    lab.open()
    lab.run(tasks, {"group_size": 0}, {"retry_count": 0})
    assert lab.ran() == {"done": runs, "cut": 2}
    assert next(iter(lab.state.jobs.values())).cause.value == "preempted"


def test_cancelling_keeps_the_tasks_that_had_finished(lab, platform):
    tasks = [lab.task("done"), lab.task("cut", lab.gate())]
    lab.run(tasks, {"group_size": 0}, exit_on_submit=True)
    lab.wait_for("cut")
    lab.record.cancel()
    assert lab.read("done/out") == "done"


def test_a_job_is_killed_where_it_cannot_be_terminated(lab, platform):
    platform.inject("terminate", answer(Reply(404)), 999)
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    lab.record.cancel()
    assert (platform.started[0].status, len(platform.seen("job/kill"))) == (standin.STOPPED, 1)


def test_a_task_edited_in_a_live_job_runs_again_once_that_job_has_ended(lab, platform):
    tasks = lab.tasks(2, lab.gate())
    lab.run(tasks, {"group_size": 0}, exit_on_submit=True)
    lab.wait_for("t0")
    lab.write("t0/in", "edited")
    driver = lab.drive(lab.file(tasks, {"group_size": 0}))
    until(lambda: lab.state.replaced)
    asked = len(platform.seen(DETAIL))
    until(lambda: len(platform.seen(DETAIL)) > asked + 2)
    assert len(platform.started) == 1
    lab.open()
    assert driver.wait(60) == 0
    assert (lab.ran(), lab.read("t0/out"), lab.read("t1/out")) == ({"t0": 2, "t1": 1}, "edited", "t1")


def test_walltime_is_named_and_finished_tasks_are_kept(lab, platform):
    with pytest.raises(TasksFailedError, match="time limit"):
        lab.run([lab.task("slow", lab.gate()), lab.task("quick")], {"walltime": "1s"}, {"retry_count": 0})
    assert lab.read("quick/out") == "quick"


@both
def test_a_failed_task_counts_as_finished_only_under_ignore_exit_code(lab, platform):
    tasks = [lab.task("t0", command="cat in >out; exit 3"), lab.task("mute", command="exit 3")]
    with pytest.raises(TasksFailedError, match="2 of 2"):
        lab.run(tasks, machine={"retry_count": 0})
    lab.machine["remote_profile"]["ignore_exit_code"] = True
    with pytest.raises(TasksFailedError, match="1 of 2") as caught:
        lab.run(tasks, machine={"retry_count": 0})
    assert (lab.read("t0/out"), caught.value.failures[0].cause) == ("t0", "missing output")


@both
def test_exit_code_is_the_scripts(lab, platform):
    tasks = [lab.task("good"), lab.task("bad", "exit 3"), lab.task("slow", lab.gate())]
    lab.run(tasks, machine={"retry_count": 0}, exit_on_submit=True)
    good, bad, slow = platform.started
    until(lambda: (good.status, bad.status) == (standin.FINISHED, standin.FAILED))
    ids = [good.id, f"{bad.id}:job_group_id:{bad.group}", str(slow.id)]
    assert list(map(lab.load_machine().exit_code, ids)) == [0, 1, None]


def test_a_job_that_fails_before_its_tasks_shows_its_output(lab, platform):
    with pytest.raises(TasksFailedError, match="no licence"):
        lab.run(lab.tasks(1), {"prepend_script": ["echo no licence; exit 1"]}, {"retry_count": 0})


@pytest.mark.parametrize(
    ("flavour", "stop", "how", "kept"),
    [
        ("Bohrium", "terminate", signal.SIGTERM, True),
        ("OpenAPI", "terminate", signal.SIGKILL, True),
        ("Bohrium", "delete", True, False),
        ("OpenAPI", "delete", False, False),
    ],
)
def test_a_job_that_its_owner_stopped_is_not_bought_again_until_the_next_run(lab, platform, stop, how, kept):
    tasks = [lab.task("done"), lab.task("cut", lab.gate())]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lab.run, tasks, {"group_size": 0})
        try:
            lab.wait_for("cut")
            (job,) = platform.started
            getattr(platform, stop)(job, how)
            until(lambda: job.process.returncode is not None)
        finally:
            lab.open()
    with pytest.raises(TasksFailedError) as caught:
        run.result()
    assert ([each.cause for each in caught.value.failures], platform.started) == (["cancelled"] * (2 - kept), [job])
    lab.run(tasks, {"group_size": 0})
    assert lab.ran() == {"done": 2 - kept, "cut": 2}


def test_a_task_that_fails_by_itself_in_a_finished_job_is_retried(lab, platform):
    def finished(request, serve):
        for job in platform.started:
            job.status = standin.FINISHED if job.status == standin.FAILED else job.status
        return serve()

    platform.inject(DETAIL, finished, 9999)
    task = lab.task("t0", "[ $DISPATCHER_ATTEMPT = 2 ] || exit 3")
    task.errlog = None  # So that the job's own output is read.
    lab.run([task])
    assert lab.ran() == {"t0": 2}


def test_a_job_that_was_terminated_in_the_queue_is_not_bought_again(lab, platform):
    platform.holding = True
    lab.run(lab.tasks(1), exit_on_submit=True)
    platform.terminate(platform.started[0])
    platform.release()
    with pytest.raises(TasksFailedError, match="terminated"):
        lab.run(lab.tasks(1))
    assert len(platform.started) == 1


def test_a_gateways_404_does_not_mean_that_a_job_is_gone(lab, platform):
    platform.holding = True
    lab.run(lab.tasks(1), exit_on_submit=True)
    platform.inject(DETAIL, answer(Reply(404)), 9999)
    with pytest.raises(RemoteError, match=r"(?s)gave up.*HTTP 404.*touch"):
        lab.run(lab.tasks(1), machine={"outage_timeout": 0.5})
    assert len(platform.started) == 1


def test_waiting_and_unfamiliar_states_are_alive(lab, platform):
    machine, job = lab.load_machine(), JobRef(Run("r", lab.work), "n", "n", 0, 1, "", "5")
    for statuses, presence in (((0, 3, 9), Presence.WAITING), ((1, 4, 6, 7, 8, 77), Presence.RUNNING)):
        for status in statuses:
            platform.inject(DETAIL, answer(standin.ok({"id": 5, "status": status})))
            assert machine.query([job])["n"].presence is presence, status


# Checking a set-up.


def checked(lab):
    return lab.load_machine(local_root=str(lab.work)).check()


@both
def test_check_passes_on_a_bare_image_with_the_least_access(lab, platform):
    platform.use_bare_image()
    steps = checked(lab)
    assert [(step.passed, "note" in step.detail) for step in steps] == [(True, False)] * 5
    assert len(platform.jobs) == 1


@pytest.mark.parametrize(
    ("flavour", "route", "reply", "said"),
    [
        ("Bohrium", "login", refusal("2104", "no"), "refused the login"),
        ("OpenAPI", "", refusal(2000, "no"), "refused the access key"),
        ("Bohrium", "project/list", standin.ok({"items": [{"id": 7}]}), "not a member of project 42; it has 7"),
        ("OpenAPI", "project/list", standin.ok({"items": [{"id": 7}]}), "not a member of project 42; it has 7"),
        ("Bohrium", "sts_token", refusal("2103", "no"), "cannot get a storage token"),
        ("OpenAPI", "job/create", refusal("2103", "no"), "cannot get a storage token"),
        ("Bohrium", "partNumber", standin.oss_error(403, "AccessDenied"), "cannot upload"),
        ("OpenAPI", "upload/binary", Reply(403), "cannot upload"),
        ("Bohrium", "machine_type", standin.ok({"type": "NULL", "msg": "sold out"}), f"{NODE}: sold out"),
    ],
)
def test_check_names_the_access_that_is_missing(lab, platform, route, reply, said):
    platform.inject(route, answer(reply), 999)
    last = checked(lab)[-1]
    assert (last.passed, platform.started) == (False, [])
    assert said in last.detail


@by_key
def test_check_names_a_missing_image(lab, platform):
    del lab.machine["remote_profile"]["image_address"]
    assert "give image_address" in checked(lab)[-1].detail


def test_check_only_notes_what_would_not_stop_a_run(lab, platform):
    describe(lab, scass_type="c64_m256_cpu", max_run_time=60)
    platform.inject("project/list", answer(Reply(404)), 999)
    machine = lab.load_machine()
    notes = "\n".join(machine.context.site_notes() + machine.site_notes(Resources(walltime="2h")))
    assert all(each in notes for each in ("project 42", "few are free", "max_run_time"))
    assert "max_run_time" not in "".join(machine.site_notes(Resources(walltime="50m")))


# Logs.


@both
def test_a_log_is_followed_without_lost_or_repeated_lines(lab, platform):
    command = f"seq 5000; {lab.note('half')}; {lab.gate()}; seq 5001 10000"
    lab.run([Task(command, "t0", outlog=None)], exit_on_submit=True)
    lab.wait_for("half")
    machine, (job,) = lab.load_machine(), platform.started
    ref = JobRef(Run("r", lab.work), "n", "n", 0, 1, "", str(job.id))
    first, cursor = machine.read_log(ref)
    assert machine.read_log(ref, cursor) == (b"", cursor)
    lab.open()
    until(lambda: job.status == standin.FINISHED)
    assert list(map(int, (first + machine.read_log(ref, cursor)[0]).split())) == list(range(1, 10001))


def test_the_first_tasks_output_shows_while_it_runs(lab, platform):
    lab.run(lab.tasks(1, f"echo step 100; {lab.note('said')}; {lab.gate()}"), exit_on_submit=True)
    lab.wait_for("said")
    ref = JobRef(Run("r", lab.work), "n", "n", 0, 1, "", str(platform.started[0].id))
    assert lab.load_machine().read_log(ref)[0] == b"step 100\n"


def test_output_log_prints_the_users_log_files_once(lab, platform, caplog):
    caplog.set_level(logging.INFO, "dispatcher")
    describe(lab, output_log=True, log_file="t*/log")
    lab.run(lab.tasks(1, "echo step 100; sleep 0.5"))
    assert caplog.text.count(f"job {platform.started[0].id}: step 100") == 1


def test_data_sets_are_attached_beside_the_inputs(lab, platform):
    platform.objects[platform._key("launching+datasets://set@1")] = b"PK\x05\x06" + bytes(18)
    describe(lab, job_resources=["launching+datasets://set@1"])
    lab.run(lab.tasks(1), exit_on_submit=True)
    (job,) = platform.started
    assert [len(job.body["jobResources"]), job.body["jobResources"][0]] == [2, "launching+datasets://set@1"]
