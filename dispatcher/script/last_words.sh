# shellcheck shell=bash disable=SC2154,SC2034
# What an attempt that did not succeed printed last. Logs are appended to, so only the job knows where its part begins.
#
# Owns: _dp_log_sizes.

_dp_size_of() { if [[ -f $_dp_tree/$_dp_dir/$1 && -s $_dp_tree/$_dp_dir/$1 ]]; then PATH=$_dp_path wc -c <"$_dp_tree/$_dp_dir/$1"; else echo 0; fi; }

_dp_has_logs_already() { [[ -s $_dp_tree/$_dp_dir/$_dp_err || -s $_dp_tree/$_dp_dir/$_dp_out ]]; }

_dp_note_log_sizes() { _dp_log_sizes="$(($(_dp_size_of "$_dp_err"))) $(($(_dp_size_of "$_dp_out")))"; }

_dp_report_words() {
    _dp_say err "$_dp_err" "${_dp_log_sizes% *}" || _dp_say out "$_dp_out" "${_dp_log_sizes#* }" ||
        _dp_event "said $_dp_i err 0 "
}

# _dp_say STREAM FILE OFFSET: fails if it has nothing. The bytes 0x1f, 0x1e and 0x1d stand for LF, CR and this script.
_dp_say() {
    local PATH=$_dp_path LC_ALL=C size text
    size=$(($(_dp_size_of "$2")))
    ((size < $3)) || size=$((size - $3))
    ((size)) || return
    text=$(tail -c $((size < 1000 ? size : 1000)) "$_dp_tree/$_dp_dir/$2" | LC_ALL=C tr -d '\0\035\036\037' | LC_ALL=C tr '\n\r' '\037\036')
    [[ $text == *[!$' \t\037\036']* ]] || return
    _dp_event "said $_dp_i $1 $((size > 1000)) ${text//"$0: "/$'\035'}"
}
