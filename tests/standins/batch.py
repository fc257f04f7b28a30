"""Stand-ins for the programs of PBS, Torque, LSF, JH UniScheduler and Fugaku: batch.py STATE KIND PROGRAM ARG...

They run the script, enforce its time limit, and hold its output back until it ends. PBS and Torque start it
in $HOME. They are stricter than the real ones in refusing an option that is given twice. In STATE, the file
`hold` keeps jobs queued, `out-of-time` brings their time limit forward, `no-history` turns off that of PBS, and
`limit` holds the most unfinished jobs.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import sys
import time

STATE, KIND, PROGRAM, *ARGUMENTS = sys.argv[1:]
FAMILY = {"Torque": "PBS", "JH_UniScheduler": "LSF"}.get(KIND, KIND)
PREFIX = {"PBS": "#PBS", "Torque": "#PBS", "LSF": "#BSUB", "JH_UniScheduler": "#JSUB", "Fugaku": "#PJM"}[KIND]
OPTIONS = {
    "PBS": "-l -q -N -A -j -o -e -J",
    "Torque": "-l -q -N -A -j -o -e -t",
    "LSF": "-n -q -J -Jd -W -P -o -e -R -M -gpu",
    "JH_UniScheduler": "-n -q -J -W -P -o -e -R -M -gpgpu",
    "Fugaku": "-L --mpi -g -o -e -j -N --comment --bulk --sparam",
}[KIND].split()
SWITCHES = ("-j", "--bulk") if KIND == "Fugaku" else ()
QUEUES = ("normal", "long")


def fail(words, status=1):
    print(words, file=sys.stderr)
    sys.exit(status)


def exists(name):
    return os.path.exists(f"{STATE}/{name}")


def read(name):
    with open(f"{STATE}/{name}") as file:
        return file.read()


def write(name, text):
    with open(f"{STATE}/tmp.{os.getpid()}", "w") as file:
        file.write(text)
    os.rename(file.name, f"{STATE}/{name}")


def jobs():
    """Each job, with `parts`: the index, phase (queued, running, ended), exit code and reason of each element."""
    found = {}
    for number in sorted(int(name[:-5]) for name in os.listdir(STATE) if name.endswith(".json")):
        job = json.loads(read(f"{number}.json"))
        job["parts"] = [[i, *json.loads(read(f"{number}.{i}.state"))] for i in job["indices"]]
        job["ended"] = all(part[1] == "ended" for part in job["parts"])
        found[str(number)] = job
    return found


# Submitting and running.


def parse(words):
    options, words = {}, list(words)
    while words and words[0].startswith("-"):
        key = words.pop(0)
        if key not in OPTIONS:
            fail(f"{PROGRAM}: illegal option {key}", 2)
        value = "" if key in SWITCHES else words.pop(0)
        if key in ("-l", "-L"):
            pairs = [each.split("=", 1) for each in value.split(",")]
        else:
            pairs = [(key + value.partition("[")[0] if key == "-R" else key, value)]
        for name, each in pairs:
            if name in options:
                fail(f"{PROGRAM}: {name} is given twice", 2)
            options[name] = each
    return options, words


def submit():
    given, rest = parse(ARGUMENTS)
    with open(rest[0]) if FAMILY != "LSF" else sys.stdin as file:
        text = file.read()
    header = re.match(r"(?:[ \t]*(?:#.*)?\n)*", text)[0].splitlines()
    prefix = os.environ.get("PBS_DPREFIX", PREFIX) if FAMILY == "PBS" else PREFIX
    options = parse(word for line in header if line.startswith(prefix) for word in shlex.split(line)[1:])[0] | given
    queue = options.get("-q") or options.get("rscgrp") or QUEUES[0]
    if queue not in QUEUES:
        fail(
            {"PBS": "qsub: Unknown queue", "LSF": f"{queue}: No such queue. Job not submitted."}.get(
                FAMILY, "[ERR.] PJM 0059 pjsub rscgrp is disabled."
            )
        )
    if KIND == "PBS":
        check_chunks(options)
    if exists("limit") and sum(not job["ended"] for job in jobs().values()) >= int(read("limit")):
        while KIND == "LSF" and "LSB_NTRIES" not in os.environ and exists("limit"):
            time.sleep(0.1)
        fail(
            {"PBS": "qsub: would exceed queue generic's per-user limit", "LSF": "Pending job threshold reached."}.get(
                FAMILY, "[ERR.] PJM 0072 pjsub Job exceeded the accept limit."
            )
        )
    name = options.get("-J" if FAMILY == "LSF" else "-N") or os.path.basename(rest[0] if rest else "stdin")
    if FAMILY == "PBS" and "-N" in options and not re.fullmatch(r"[A-Za-z]\S{0,14}", name):
        fail("qsub: illegal -N value", 2)
    ranges = (
        name.partition("[")[2] if FAMILY == "LSF" else options.get("-J") or options.get("-t") or options.get("--sparam")
    )
    first, last = map(int, re.findall(r"\d+", ranges)) if ranges else (0, 0)
    number = 100
    while True:
        with contextlib.suppress(FileExistsError), open(f"{STATE}/{(number := number + 1)}.sh", "x") as file:
            file.write(text)
            break
    job = {"number": number, "name": name.partition("[")[0], "queue": queue, "options": options, "array": bool(ranges)}
    job |= {"indices": list(range(first, last + 1)), "arguments": " ".join(ARGUMENTS)}
    job["launch"] = os.environ.get("DISPATCHER_LAUNCH")
    for index in job["indices"]:
        write(f"{number}.{index}.state", json.dumps(["queued", None, ""]))
    write(f"{number}.json", json.dumps(job))
    for index in job["indices"]:
        if not os.fork():
            try:
                supervise(job, index, text)
            finally:
                os._exit(0)
    replies = {"PBS": pbs_id(job), "LSF": f"Job <{number}> is submitted to default queue <{queue}>."}
    print(replies.get(FAMILY, f"[INFO] PJM 0000 pjsub Job {number} submitted."))


def check_chunks(options):
    """As OpenPBS's req_quejob.c, in the words of its pbs_messages.c."""
    job_wide = [key for key in ("nodes", "ncpus", "ngpus", "mem", "vmem", "arch", "host") if key in options]
    if job_wide and ("select" in options or "place" in options):
        fail(f'qsub: "-lresource=" cannot be used with "select" or "place", resource is: {job_wide[0]}')
    if "place" in options and "select" not in options:
        fail('qsub: Cannot have "place" without "select"')


def node_file(job):
    """A line for each MPI rank. By pbs_resources(7B) a chunk has one, and without scatter chunks may share a node."""
    options = job["options"]
    count, *parts = (options.get("select") or options.get("nodes", "1")).split(":")
    chunk = dict(part.split("=") for part in parts)
    is_scattered = "nodes" in options or options.get("place") == "scatter"
    ranks = int(chunk.get("mpiprocs") or chunk.get("ppn", 1))
    write(f"{job['number']}.nodes", "".join(f"node{i * is_scattered}\n" * ranks for i in range(int(count))))
    return f"{STATE}/{job['number']}.nodes"


def threads(job):
    """By pbs_resources(7B), `ompthreads` is the chunk's `ncpus` unless it is given."""
    chunk = dict(part.split("=") for part in job["options"].get("select", "1").split(":")[1:])
    return chunk.get("ompthreads") or chunk.get("ncpus", "1")


def pbs_id(job, index=""):
    return f"{job['number']}[{index}].head" if job["array"] else f"{job['number']}.head"


def variables(job, index):
    number, index = str(job["number"]), str(index)
    if KIND == "PBS":
        ids = {"PBS_JOBID": pbs_id(job, index), "PBS_ARRAY_INDEX": index}
        return {**ids, "PBS_NODEFILE": node_file(job), "OMP_NUM_THREADS": threads(job)}
    return {
        "Torque": {"PBS_JOBID": pbs_id(job, index), "PBS_ARRAYID": index},
        "LSF": {"LSB_JOBID": number, "LSB_JOBINDEX": index},
        "JH_UniScheduler": {"JH_JOBID": number, "JH_ARRAY_JOBINDEX": index},
        "Fugaku": {"PJM_JOBID": number, "PJM_BULKNUM": index},
    }[KIND]


def time_limit(options):
    if clock := options.get("walltime") or options.get("elapse"):
        return sum(int(part) * 60**i for i, part in enumerate(reversed(clock.split(":"))))
    return int(options.get("-W", 10)) * 60


def ending_signals(why):
    """Those before SIGKILL, 10 s apart. After SIGUSR2 at the run limit, the real LSF waits 10 minutes."""
    if KIND != "LSF":
        return [signal.SIGTERM]
    return [signal.SIGUSR2, signal.SIGINT, signal.SIGTERM] if why == "time" else [signal.SIGINT, signal.SIGTERM]


def supervise(job, index, text):
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    key, deleted, options = f"{job['number']}.{index}", f"{job['number']}.deleted", job["options"]
    while exists("hold") and not exists(deleted):
        time.sleep(0.05)
    if exists(deleted):
        return write(f"{key}.state", json.dumps(["ended", None, "deleted"]))
    write(f"{key}.state", json.dumps(["running", None, ""]))
    if not (child := os.fork()):
        os.setsid()
        os.dup2(os.open(f"{STATE}/{key}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1 if "-j" in options else os.open(f"{STATE}/{key}.err", os.O_WRONLY | os.O_CREAT), 2)
        if FAMILY == "PBS":
            os.chdir(STATE)
        shell = [*text.partition("\n")[0][2:].split(), f"{STATE}/{job['number']}.sh"]
        os.execve(shell[0], shell, {"HOME": STATE, "PATH": os.defpath, **variables(job, index)})
    deadline, why, signals = time.monotonic() + time_limit(options), "", iter(())
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline or (not why and (exists(deleted) or exists("out-of-time") or not exists(""))):
            if not why:
                why = "deleted" if exists(deleted) else "time"
                signals = iter(ending_signals(why))
            os.killpg(child, next(signals, signal.SIGKILL))
            deadline = time.monotonic() + 10
        time.sleep(0.05)
    for stream, flag in (("out", "-o"), ("err", "-e")):
        if exists(f"{key}.{stream}"):
            path = options.get(flag, f"{job['name']}.{stream[0]}%J").replace("%J", str(job["number"]))
            with contextlib.suppress(OSError), open(path, "a" if FAMILY == "LSF" else "w") as file:
                file.write(read(f"{key}.{stream}"))
    code = os.waitstatus_to_exitcode(ended[1])
    return write(f"{key}.state", json.dumps(["ended", code if code >= 0 else 128 - code, why]))


# Asking and cancelling.


def named():
    return [word for word in ARGUMENTS if word[0].isdigit()]


def number_of(word):
    return re.match(r"\d+", word)[0]


def qstat():
    everything, history, status = jobs(), "-x" in ARGUMENTS, 0
    if history and KIND == "Torque":
        return print("<Data></Data>")
    if history and exists("no-history"):
        fail("qstat: PBS is not configured to maintain job history", 168)
    if "-u" in ARGUMENTS:
        print("\nhead:\nJob ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time\n" + "-" * 78)
        for job in everything.values():
            if KIND == "Torque" or not job["ended"]:
                print(
                    f"{pbs_id(job)[:-1]}* someone  {job['queue']:8} {job['name'][:10]}  --    1   1    --    --  R   --"
                )
        return None
    for word in named():
        job = everything.get(number_of(word))
        if job is None or (job["ended"] and KIND == "PBS" and not history):
            status = 35 if job else 153
            words = f"{word} Job has finished, use -x or -H to obtain historical job information"
            print(f"qstat: {words if job else f'Unknown Job Id {word}'}", file=sys.stderr)
        elif job["array"] and "-t" not in ARGUMENTS:
            queued = all(part[1] == "queued" for part in job["parts"])
            phase = "ended" if job["ended"] else "queued" if queued else "begun"
            describe(job, "", phase, int(any(part[2] for part in job["parts"])), "")
        else:
            for part in job["parts"]:
                describe(job, *part)
    sys.exit(status)


def describe(job, index, phase, code, why):
    pro = KIND == "PBS"
    state = {"queued": "Q", "running": "R", "begun": "B", "ended": "F" if pro else "C"}[phase]
    facts = {"Job_Name": job["name"], "job_state": state, "queue": job["queue"]}
    facts["Submit_arguments" if pro else "submit_args"] = job["arguments"]
    if phase == "ended" and code is not None:
        facts["Exit_status" if pro else "exit_status"] = {"time": -29 if pro else -11, "deleted": 271}.get(why, code)
    if why == "deleted" and pro:
        facts |= {"substate": 91, "comment": "Job run and terminated by someone@head"}
    print(f"Job Id: {pbs_id(job, index)}.cluster.example")
    for key, value in facts.items():
        print("\n\t".join(re.findall(".{1,70}", f"    {key} = {value}")))
    print()


def bjobs():
    everything = jobs()
    if "-env" in ARGUMENTS:
        return print(f"HOME={STATE}\nDISPATCHER_LAUNCH={everything[named()[0]]['launch']}")
    if not everything:
        fail("No job found", 255)
    if KIND != "LSF":
        print("JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME")
    for job in everything.values():
        for index, phase, code, why in job["parts"] if "-a" in ARGUMENTS or not job["ended"] else ():
            state = {"queued": "PEND", "running": "RUN", "ended": "EXIT" if code or why else "DONE"}[phase]
            name = f"{job['name']}[{index}]" if job["array"] else job["name"]
            if KIND != "LSF":
                host = "" if phase == "queued" else "2*node1"
                print(f"{job['number']}     someone {state:5} {job['queue']:10} head {host:11} {name} Dec  5 10:02")
                continue
            *fields, delimiter = shlex.split(ARGUMENTS[ARGUMENTS.index("-o") + 1])
            reason = {"time": "TERM_RUNLIMIT: job killed", "deleted": "TERM_OWNER: job killed by owner"}.get(why)
            facts = {"jobid": job["number"], "stat": state, "queue": job["queue"], "exit_code": code, "job_name": name}
            facts |= {"exit_reason": reason, "job_description": job["options"].get("-Jd")}
            print(delimiter[-1].join(str(facts[field] or "-") for field in fields))
    return None


def pjstat():
    (fields,) = [word.partition("=")[2].split(",") for word in ARGUMENTS if word.startswith("--choose=")]
    print(",".join(["H", *map(str.upper, fields)]))
    for number, job in jobs().items():
        if job["ended"] != ("-H" in ARGUMENTS) or (named() and number not in named()):
            continue
        rows = [[f"{number}[{i}]" if job["array"] else number, *rest] for i, *rest in job["parts"]]
        if job["array"]:
            rows.insert(0, [number, "ended" if job["ended"] else "queued", None, ""])
        for name, phase, code, why in rows:
            state = "CCL" if why == "deleted" else {"queued": "QUE", "running": "RUN", "ended": "EXT"}[phase]
            facts = {"jid": name, "jnam": job["name"], "st": state, "rscg": job["queue"], "pc": 11 * (why == "time")}
            facts |= {"ec": "-" if code is None else code, "cmt": job["options"].get("--comment", "")}
            print(",".join(["", *(str(facts[field]) for field in fields)]))


def cancel():
    everything, status = jobs(), 0
    for word in named():
        job = everything.get(number_of(word))
        if job and not job["ended"]:
            write(f"{job['number']}.deleted", "")
            if FAMILY == "LSF":
                print(f"Job <{word}> is being terminated")
            continue
        complaints = {
            "PBS": f"qdel: Job has finished {word}" if job else f"qdel: Unknown Job Id {word}",
            "Torque": f"qdel: Request invalid for state of job {word}" if job else f"qdel: nonexistent job id: {word}",
            "LSF": f"Job <{word}>: {'Job has already finished' if job else 'No matching job found'}",
            "Fugaku": f"[ERR.] PJM 0181 pjdel Job non-existent job({word}).",
        }
        print(complaints.get(KIND) or complaints[FAMILY], file=sys.stderr)
        status = 1
    sys.exit(status)


if PROGRAM.endswith("sub"):
    submit()
else:
    {"qstat": qstat, "bjobs": bjobs, "jjobs": bjobs, "pjstat": pjstat}.get(PROGRAM, cancel)()
