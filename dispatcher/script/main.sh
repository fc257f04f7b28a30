# shellcheck shell=bash
# A job, from its start to its end. Bash 3.2 or newer. render.py puts the job's settings and the other files before this,
# and environment.py's lines in the place of `: the set-up`. docs/formats.md describes what it reads and writes.
# The steps are in runner.sh, unless another file is named. hooks.sh has what a context or a scheduler may replace.
#
# It is no function, as `declare` and `return` in the user's set-up would then mean something else. That set-up runs in
# this shell and may change anything, PATH included. So our names have a prefix, and each task needs only built-ins.

_dp_claim_or_leave
_dp_say_that_it_has_begun
_dp_open_own_folder
_dp_find_deadline  # deadline.sh
_dp_start_watchdog
_dp_has_work || _dp_finish  # pool.sh or alone.sh
_dp_get_files
_dp_look_at_disk  # shared_logs.sh
_dp_start_nodes  # nodes.sh, in a job of several.
_dp_note_inherited  # launchers.sh

: the set-up

_dp_take_the_shell_back
_dp_prepare_launchers
_dp_run_tasks  # With dealer.sh and slot.sh.
_dp_run_append_script
_dp_finish
