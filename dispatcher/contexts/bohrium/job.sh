# shellcheck shell=bash disable=SC2154,SC2034
# The runner's hooks on Bohrium, where a job starts from one zip file and only named folders come back.
# Results are linked into $_dp_run/tree, so the platform never has to interpret a user's file name.

_dp_place=_dp_link _dp_libraries=$LD_LIBRARY_PATH _dp_is_alone_on_its_disk=1

_dp_claim() { mkdir -p "$_dp_run"/{claims,events,logs,marks,tags,early,tree,saved,checkpoints,known}; }
_dp_claim_is_gone() { return 1; }

# The driver hears nothing until the job has ended, so it has not retried the task elsewhere.
_dp_failed_before() { return 1; }

_dp_fetch() {
    local entry mode file
    while IFS= read -r -d '' entry; do
        mode=${entry%% *} entry=${entry#* } file=$_dp_tree/${entry#* }
        touch -d "@${entry%% *}" "$file"
        [[ $mode == 644 ]] || chmod "$mode" "$file" || return
    done <"$_dp_run/attributes"
    [[ -e $_dp_run/known/common ]] || _dp_note_known common . .
    # A job that the platform has started again with its whole folder is further on than these.
    ((_dp_requeued)) || for file in "$_dp_run"/restore/*.tar; do
        [[ ! -e $file ]] || ! _dp_has_tar || tar -xf "$file" -C "$_dp_tree" || return
    done
    _dp_restore_checkpoints
}

_dp_keep_task() {
    if [[ $_dp_end == exit ]] && ((_dp_ignore_exit)); then
        echo "dispatcher: $_dp_dir exited with $_dp_code, which ignore_exit_code lets pass" >&2
        _dp_end=ok
        _dp_check_outputs
    fi
    [[ $_dp_end == ok && $_dp_saves ]] && _dp_drop_checkpoints
    # Now too: if the node is reclaimed, the task does not run again to make its share of them.
    if [[ $_dp_end == ok ]] && ((${#_dp_common[@]})); then _dp_gather_common_outputs; fi
    _dp_see_to_undeclared
    _dp_gather tree "$_dp_dir" "$_dp_out" "$_dp_err" "${_dp_results[@]}" || return
    [[ $_dp_end == ok ]] || _dp_save_steps
    return 0
}

# One slot at a time.
_dp_gather_common_outputs() {
    local PATH=$_dp_path
    until mkdir "$_dp_tmp/gathering" 2>/dev/null || [[ ! -d $_dp_tmp ]] || _dp_is_stopping; do sleep 0.05; done
    _dp_gather early . "${_dp_common[@]}"
    rm -rf "$_dp_tmp/gathering"
}

_dp_store_leftovers() { _dp_gather tree . "${@:2}"; }

_dp_keep_job() {
    local PATH=$_dp_path
    _dp_see_to_the_rest job
    _dp_gather tree . "${_dp_common[@]}" && rm -rf "$_dp_run/early" && mkdir "$_dp_run/early"
}

# A retry starts on a new disk, so it can skip a finished step only if it gets the folder too.
_dp_save_steps() (
    [[ ${_dp_step_tags[0]} && -e $_dp_run/tags/${_dp_step_tags[0]} ]] && ((!_dp_shared)) || exit 0
    PATH=$_dp_path own=./${_dp_run##*/} file=$_dp_run/saved/$_dp_tag
    _dp_has_tar || exit 0
    _dp_let_checkpoints_go_first
    if ! _dp_is_to_go_on; then
        _dp_find_base && ((_dp_base)) && _dp_go_back_to "$_dp_base" "${_dp_spare[@]}" || exit 0
    fi
    set +f
    cd "$_dp_tree" && tar -cf "$file.part" --exclude="$own" "./$_dp_dir" &&
        tar -rf "$file.part" "$own/tags/$_dp_tag".* && mv "$file.part" "$file.tar"
    rm -f "$file.part"
)

_dp_has_tar() {
    type -P tar >/dev/null && return
    _dp_event "warn this image lacks tar, so a retry repeats the steps that had finished"
    return 1
}

# _dp_gather INTO FOLDER PATTERN...
_dp_gather() (
    local PATH=$_dp_path into=$1 folder=$2 status=0 pattern matches file
    cd "$_dp_tree/$folder" 2>/dev/null || exit 0
    for pattern in "${@:3}"; do
        _dp_expand "$pattern"
        [[ $pattern == . ]] && matches=(./* ./.[!.]* ./..?*)
        for file in "${matches[@]}"; do
            if [[ ! -e $file ]] || _dp_is_the_jobs "$folder/$file"; then continue; fi
            $_dp_place "$file" "$_dp_run/$into/$folder/${file%/*}" || status=1
        done
    done
    exit "$status"
)

_dp_is_the_jobs() {
    local path=$1
    while [[ $path == ./* ]]; do path=${path#./}; done
    [[ $path/ == "${_dp_run##*/}"/* || $path == STDOUTERR ]]
}

# _dp_link FILE FOLDER
_dp_link() {
    [[ -d $2 ]] || mkdir -p "$2" || return
    [[ $1 -ef $2/${1##*/} ]] || cp -RLlf "$1" "$2" 2>/dev/null || _dp_copy "$1" "$2"
}

# A link that leads nowhere has no content to lose.
_dp_copy() {
    local complaints
    mkdir -p "$2" && rm -rf "${2:?}/${1##*/}" || return
    complaints=$(cp -RLp "$1" "$2" 2>&1) || _dp_has_dead_link "$1" || { echo "$complaints" >&2; return 1; }
}

_dp_has_dead_link() {
    local file
    [[ -L $1 && ! -e $1 ]] && return
    [[ -d $1 ]] || return
    for file in "$1"/* "$1"/.[!.]* "$1"/..?*; do _dp_has_dead_link "$file" && return; done
    return 1
}
