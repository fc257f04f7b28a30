# shellcheck shell=bash disable=SC2154,SC2034
# In the place of pool.sh, for a job that is a pool of one: every claim succeeds, and there is no other list.

_dp_has_work() { :; }
_dp_prepare_pool() { :; }
_dp_win() { _dp_number=$_dp_position; }
_dp_is_gone() { return 1; }
_dp_next_list() { return 1; }
_dp_get_ready() { :; }  # Its inputs were looked for before the set-up.
_dp_count_result() { :; }
_dp_has_lost_patience() { return 1; }  # No other job could show that it is the node's fault.
