# shellcheck shell=bash disable=SC2154,SC2034
# For a job that shares no disk: fetching what fed.sh expects to find, and storing the outputs that stay.
#
# A task's entry sets _dp_archives, each a key and the folder that it belongs in, and _dp_brought, a pack from the driver.
# $_dp_run/fed/ has a file for each that is here already. It may also set _dp_staying, its remote outputs.

# 3 if the store has lost some of it.
_dp_fetch_fed_files() {
    local archive _dp_unpack_options=()
    [[ $_dp_pool ]] && _dp_unpack_options=(--skip-old-files)  # Another task may be reading them.
    if [[ $_dp_brought && ! -e $_dp_run/fed/$_dp_brought ]]; then
        _dp_unpack "$_dp_brought" "$_dp_tree" && : >"$_dp_run/fed/$_dp_brought" || return
    fi
    for archive in "${_dp_archives[@]}"; do _dp_fetch_result "${archive%% *}" "${archive#* }" || return; done
    _dp_note_known common . "${_dp_fed[@]}"
}

# _dp_fetch_result KEY FOLDER
_dp_fetch_result() {
    local file=$_dp_tmp/result.$_dp_slot.tar tag=${1##*/}
    [[ -e $_dp_run/fed/${1//\//.} ]] && return
    _dp_store get "$1" "$file" || { (($? == 1)) && return 3; return 2; }
    tag=${tag%.tar}
    [[ ! -e $_dp_run/marks/${tag%_*}.0 ]] || (_dp_set_failure_aside "$tag" "$2") || return
    mkdir -p "$_dp_tree/$2" && $_dp_tar -xof "$file" -C "$_dp_tree/$2" && rm -f "$file" || return
    : >"$_dp_run/fed/${1//\//.}"
    _dp_note_known common "$2" .
}

# _dp_set_failure_aside TAG FOLDER, in a subshell. It succeeded elsewhere, after an attempt here.
_dp_set_failure_aside() {
    _dp_marks=$_dp_run/marks/${1%_*} _dp_dir=$2
    eval "$(<"$_dp_marks.scope")"
    _dp_mark end && _dp_go_back_to 0 && rm -f "$_dp_marks.0"
}

_dp_store_what_stays() {
    _dp_pack_up "kept/$_dp_mirror/$_dp_tag.tar" "$_dp_tree/$_dp_dir" "${_dp_staying[@]}" || return
    : >"$_dp_run/fed/kept.$_dp_mirror.$_dp_tag.tar"
}

# Of the caller's `files`.
_dp_leave_out_what_stays() {
    local file pattern others=()
    for file in "${files[@]}"; do
        for pattern in "${_dp_staying[@]}"; do [[ $file == "$pattern" ]] && continue 2; done
        others+=("$file")
    done
    files=("${others[@]}")
}
