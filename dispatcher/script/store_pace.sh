# shellcheck shell=bash disable=SC2154,SC2034
# Replacing objects sparingly in a bucket that keeps, and bills, each old version. A checkpoint of 1 GB that was stored
# every five minutes would leave 2 TB there in a week.
#
# An object is next replaced after a second for each 10 kB of it. A large one would then never be, so the pause is at
# most half as long as the object has been there: two thirds of the work are always safe.
#
# Owns: _dp_is_paced (Bohrium has store_checkpoints.sh without this file), _dp_keeps_old_versions, and
# $_dp_run/pace.KEY, which says when the object was first stored and is next due.

_dp_is_paced=1 _dp_keeps_old_versions=''

# _dp_note_pace KEY BYTES: after storing it.
_dp_note_pace() {
    local file=$_dp_run/pace.${1//\//.} first='' pause=$((${2:-0} / 10000)) longest
    IFS=' ' read -r first _ 2>/dev/null <"$file"
    longest=$(((SECONDS - ${first:=$SECONDS}) / 2))
    echo "$first $((SECONDS + (pause < longest ? pause : longest)))" >|"$file"
}

# _dp_is_due KEY
_dp_is_due() {
    local due=0
    read -r _ due 2>/dev/null <"$_dp_run/pace.${1//\//.}"
    ((SECONDS >= due)) || _dp_is_being_ended || ! _dp_bucket_keeps_old_versions
}

# Asked only once it matters. The driver has found it out.
_dp_bucket_keeps_old_versions() {
    if [[ -z $_dp_keeps_old_versions ]]; then
        _dp_store get keeps-old-versions "$_dp_run/keeps-old-versions"
        _dp_keeps_old_versions=$(($? != 1))
    fi
    ((_dp_keeps_old_versions))
}
