# shellcheck shell=bash disable=SC2154,SC2030,SC2031,SC2015
# The runner's hooks for a job that shares no disk with the driver. The run's folder and the tree are
# local; what the driver must see goes to the object store, through the context's store_ functions.
#
# Owns: _dp_environment, _dp_libraries, _dp_again, _dp_inputs, _dp_next_orders, _dp_last_peek, and options for tar.

_dp_environment=$(export -p) _dp_libraries=$LD_LIBRARY_PATH _dp_again=0 _dp_tar_options=()
_dp_inputs=$_dp_run/inputs _dp_unpack_options=() _dp_slot='' _dp_is_still_whole=: _dp_is_alone_on_its_disk=1

# A job's disk has only what the store had for its task. store_pool.sh sees to a task that comes to one job twice.
_dp_begin_attempt() { :; }

# _dp_store get KEY FILE, or put|create|hint FILE KEY.
# With the job's own programs and credentials, whatever the user's set-up did, and with patience.
_dp_store() (
    { set +aefuxC +o pipefail; } 2>/dev/null  # A trace would show the credentials.
    trap '' TERM
    IFS=$' \t\n'
    # shellcheck disable=SC2046
    unset $(compgen -e -X '_dp_*') 2>/dev/null
    eval "$_dp_environment" 2>/dev/null
    # A job that is being stopped may outlive its run, and must leave nothing behind then.
    if [[ ($1 == put || $1 == hint) && -e $_dp_tmp/stop ]]; then
        store_get "$_dp_prefix/manifest.json" "$2.manifest" </dev/null
        (($? != 1)) || return 0
    fi
    pauses=(1 2 4 8 16 32)
    # A result is worth a quarter of an hour of the node.
    [[ $1 == put && ($3 == results/* || $3 == kept/*) ]] && while ((${#pauses[@]} < 34)); do pauses+=(30); done
    if [[ $1 == get ]]; then key=$2; else key=$3; fi
    if [[ $key == kept/* ]]; then key=$_dp_keep_root/${key#*/}; else key=$_dp_prefix/$key; fi
    for pause in "${pauses[@]}" 0; do
        case $1 in
            get) store_get "$key" "$3" ;;
            # Not worth a wait: many jobs write one hint, and Cloud Storage takes one write a second to a name.
            hint) store_put "$2" "$key" 2>/dev/null; return ;;
            *) "store_$1" "$2" "$key" ;;
        esac </dev/null
        status=$?
        ((status > 1)) || return "$status"
        [[ $pause == 30 && -e $_dp_tmp/stop ]] && break
        sleep "$pause"
    done
    return 2
)

_dp_claim() {
    local holder='' file=$_dp_run/claims/$_dp_name
    mkdir -p "$_dp_tree" "$_dp_run"/{claims,events,jobs,logs,marks,tags,inputs,known,fed,waiting} && echo "$_dp_id" >"$file" || exit
    _dp_store create "$file" "claims/$_dp_name"
    case $? in
        0)  # Cleaning removes the manifest first, so this tells a free claim from one that was cleaned away.
            _dp_store get manifest.json "$_dp_run/manifest.json" || { (($? == 1)) && return 1; exit 1; }
            return 0 ;;
        2) exit 1 ;;
    esac
    _dp_store get "claims/$_dp_name" "$file" || exit 1
    read -r holder <"$file"
    [[ $holder == "$_dp_id" ]] || return 1
    # The same job once more: its events go on where they ended.
    _dp_again=1
    _dp_store get "events/$_dp_name" "$_dp_run/events/$_dp_name" || { (($? == 1)) && : >"$_dp_run/events/$_dp_name"; } ||
        exit 1
}

# Done in _dp_keep_job: once the driver has seen the last event it may clean, so nothing is stored after that.
_dp_release() { :; }

_dp_get_input() {
    [[ -e $_dp_inputs.last/$1 ]] && mv -f "$_dp_inputs.last/$1" "$_dp_inputs/$1"  # In a pool: the slot's last task had it.
    [[ -e $_dp_inputs/$1 ]] || _dp_store get "inputs/$1" "$_dp_inputs/$1" && return
    (($? == 1)) && rm -f "$_dp_inputs/$1" && return 3
    return 2
}

# _dp_unpack PACK FOLDER: 3 if the store has lost some of it.
_dp_unpack() {
    local line digest mode name pack=$_dp_inputs/$1.tar
    _dp_get_input "$1.tar" || return
    mkdir -p "$2" && $_dp_tar -xof "$pack" -C "$2" "${_dp_unpack_options[@]}" || return
    [[ -e $2/.dispatcher ]] || return 0
    while IFS= read -r -d '' line; do  # In one piece, or a name would lose the spaces at its end.
        digest=${line%% *} line=${line#* }
        mode=${line%% *} name=${line#* }
        [[ ${_dp_unpack_options[0]} && -s $2/$name ]] && continue
        _dp_get_input "$digest" || return
        # The pack may have an empty file with its time. If not, it may only say whether the file is executable.
        case $mode in 0) mode=644 ;; 1) mode=755 ;; esac
        mkdir -p "$2/${name%/*}" && cp "$_dp_inputs/$digest" "$_dp_inputs/copy" || return
        [[ ! -e $2/$name ]] || touch -r "$2/$name" "$_dp_inputs/copy" 2>/dev/null
        chmod "$mode" "$_dp_inputs/copy" && mv -f "$_dp_inputs/copy" "$2/$name" || return
    done <"$2/.dispatcher"
    rm "$2/.dispatcher"
}

# _dp_optional KEY FILE: succeeds if it is there, and ends the job if that cannot be told.
_dp_optional() {
    _dp_store get "$1" "$2" && return
    (($? == 1)) || _dp_die "cannot read $1 from the store"
    rm -f "$2"
    return 1
}

_dp_fetch_list() { _dp_store get "jobs/$1.tasks" "$_dp_run/jobs/$1.tasks"; }

_dp_for_each_task() {
    local next
    while IFS= read -r -d '' next; do
        eval "$next"
        "$1" || return
    done <"$_dp_run/jobs/$_dp_name.tasks"
}

_dp_fetch_task() {
    if ((_dp_again || _dp_attempt > 1)) && _dp_optional "tags/$_dp_tag" "$_dp_run/tags/$_dp_tag"; then return; fi
    [[ -z $_dp_is_fed ]] || _dp_fetch_fed_files || { (($? == 3)) && _dp_lacks[_dp_i]="in the store"; } || return
    [[ -z $_dp_pack ]] || _dp_unpack "$_dp_pack" "$_dp_tree/$_dp_dir" || { (($? == 3)) && _dp_lacks[_dp_i]="in the store"; } ||
        return
    [[ -z $_dp_pack ]] || _dp_note_sent
}

# In a pool, a task's files are fetched when it has been claimed.
_dp_fetch() {
    [[ $_dp_pool ]] || _dp_fetch_list "$_dp_name" || return
    _dp_optional revoked "$_dp_run/revoked"
    [[ -z $_dp_common ]] || _dp_unpack "$_dp_common" "$_dp_tree" || { (($? == 3)) && _dp_lacks_common="in the store (common)"; } ||
        return
    _dp_note_known common . .
    [[ $_dp_pool ]] || _dp_for_each_task _dp_fetch_task || return
    rm -rf "$_dp_inputs"
    if ((${#_dp_common_outputs[@]})); then
        # The pause is for the file system's clock to tick, so that any later change shows.
        _dp_survey >"$_dp_run/fetched" && cp "$_dp_run/fetched" "$_dp_run/stored" && sleep 0.02 || return
    fi
    [[ $_dp_pool ]] || _dp_for_each_task _dp_restore_task
}

# What an earlier attempt left in the folder: checkpoints, and the steps that they stand for.
_dp_restore_task() {
    local archive=$_dp_tmp/state.$_dp_slot.tar
    [[ -e $_dp_run/tags/$_dp_tag ]] && return
    _dp_restore_folder "$archive" || return
    [[ $_dp_saves ]] && _dp_optional "results/${_dp_tag%_*}.checkpoint.tar" "$archive" || return 0
    mkdir -p "$_dp_tree/$_dp_dir" && $_dp_tar -xof "$archive" -C "$_dp_tree/$_dp_dir" && rm -f "$archive"
}

_dp_restore_folder() {
    local mark archive=$1
    # A host may vanish between storing a step and reporting that the task had started at all.
    ((_dp_again || _dp_attempt > 1 || ${#_dp_step_tags[@]})) || return 0
    _dp_optional "state/$_dp_tag.tar" "$archive" || return 0
    mkdir -p "$_dp_tree/$_dp_dir" && $_dp_tar -xof "$archive" -C "$_dp_tree/$_dp_dir" || return
    for mark in "${_dp_step_tags[@]}"; do
        grep -qsxF "$mark" "$_dp_tree/$_dp_dir/.dispatcher" && : >"$_dp_run/tags/$mark"
    done
    rm -f "$_dp_tree/$_dp_dir/.dispatcher" "$archive"
}

# _dp_pack_up KEY FOLDER PATTERN...: store whatever matches.
_dp_pack_up() (
    local key=$1 archive=$_dp_tmp/${1//\//.} status options=(-h --hard-dereference)
    [[ $key == state/* ]] && options=()  # A link may lead to a whole data set, and the next job can follow it too.
    export PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries
    trap '' TERM
    mkdir -p "$2" && cd "$2" || return
    shift 2
    set +eu +o pipefail
    _dp_matching "$@" | LC_ALL=C $_dp_tar --format=posix -cf "$archive" "${options[@]}" "${_dp_tar_options[@]}" --null -T -
    (($? <= 1)) && $_dp_is_still_whole && _dp_store put "$archive" "$key"
    status=$?
    ((status == 0)) && [[ $key == *.checkpoint.tar ]] && _dp_note_pace "$key" "$(wc -c <"$archive")"
    rm -f "$archive"
    return "$status"
)

# Size, change time and name of each common output, NUL-ended.
_dp_survey() (
    export PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries LC_ALL=C
    trap '' TERM
    cd "$_dp_tree" || return
    _dp_matching "${_dp_common_outputs[@]}" |
        du -0ablL --time=ctime --time-style=+%s.%N --files0-from=- 2>/dev/null | sort -zu
)

# _dp_keep_common SURVEY KIND: store the common outputs that have changed since that survey. Inputs that
# this job left alone stay out, as another job may have changed them.
_dp_keep_common() (
    export PATH=$_dp_path LD_LIBRARY_PATH=$_dp_libraries
    trap '' TERM
    local line names=() survey=$_dp_run/survey.$2 _dp_tar_options=(--no-recursion)
    [[ $2 == all ]] || _dp_tar_options+=(--ignore-failed-read)  # Other slots may be removing files.
    _dp_now
    _dp_survey >"$survey" && cp "$_dp_run/$1" "$survey.old" || return  # Another slot may replace it.
    LC_ALL=C sort -z "$survey.old" "$survey.old" "$survey" | LC_ALL=C uniq -zu >"$survey.new" || return
    while IFS= read -r -d '' line; do names+=("${line#*$'\t./'}"); done <"$survey.new"
    if [[ ! -s $survey && $2 == all ]]; then names=("${_dp_common_outputs[@]}") _dp_tar_options=(); fi  # Not GNU's du.
    if [[ $2 == all ]] || ((${#names[@]})); then
        _dp_pack_up "results/common.$_dp_tree_id.${_dp_time/./_}.$_dp_name-${_dp_tmp##*.}.$2.tar" "$_dp_tree" "${names[@]}" ||
            return
    fi
    rm -f "$survey".*
    mv -f "$survey" "$_dp_run/stored"
)

# A folder that other tasks use too cannot be saved for one of them; its steps start over.
_dp_keep_step() {
    local mark
    ((_dp_chief && !_dp_shared)) || return 0
    for mark in "${_dp_step_tags[@]}"; do
        [[ -e $_dp_run/tags/$mark ]] && echo "$mark"
    done >"$_dp_tree/$_dp_dir/.dispatcher"
    _dp_pack_up "state/$_dp_tag.tar" "$_dp_tree/$_dp_dir" .
    PATH=$_dp_path rm -f "$_dp_tree/$_dp_dir/.dispatcher"
}

_dp_store_leftovers() { _dp_pack_up "leftovers/$1.tar" "$_dp_tree" "${@:2}"; }

_dp_keep_task() {
    _dp_see_to_undeclared
    local files=("${_dp_results[@]}" ${_dp_out:+"$_dp_out"} ${_dp_err:+"$_dp_err"})
    [[ $_dp_staying ]] && _dp_leave_out_what_stays
    if [[ $_dp_end != ok ]]; then
        [[ $_dp_end == lost-* ]] && return
        _dp_let_checkpoints_go_first
        if [[ $_dp_end == revoked ]]; then
            files=(${_dp_out:+"$_dp_out"} ${_dp_err:+"$_dp_err"})
        elif [[ $_dp_retry_from == folder || $_dp_has_just_saved ]]; then
            _dp_keep_step
        fi
        _dp_pack_up "results/$_dp_tag.failed.tar" "$_dp_tree/$_dp_dir" "${files[@]}"
        return
    fi
    [[ -z $_dp_staying ]] || _dp_store_what_stays || return
    _dp_pack_up "results/$_dp_tag.tar" "$_dp_tree/$_dp_dir" "${files[@]}" || return
    : >"$_dp_run/fed/results.$_dp_tag.tar"
    ((_dp_replicated)) && return
    # Before the tag: if the host then vanishes, the task does not run again to make its share of them.
    [[ ! -e $_dp_run/stored ]] || _dp_keep_common stored "$_dp_i" || return
    : >"$_dp_run/tags/$_dp_tag"
    _dp_store put "$_dp_run/tags/$_dp_tag" "tags/$_dp_tag"
    _dp_offer_outputs || :
}

_dp_offer_outputs() { :; }  # See store_cache.sh.

_dp_keep_job() {
    _dp_see_to_the_rest "$_dp_tree_id.job-$_dp_name"
    if [[ -e $_dp_run/stored ]] && ! _dp_keep_common fetched all; then
        _dp_event "warn the common outputs could not be stored as they were at the job's end"
    fi
    _dp_must_not_run_again || return 0
    echo closed >"$_dp_run/claims/closed"
    _dp_store put "$_dp_run/claims/closed" "claims/$_dp_name"
}

_dp_send_events() { ! _dp_is_due "events/$_dp_name" || _dp_store_events; }

# The whole file each time, from one process at a time, so that the object only ever grows.
_dp_store_events() {
    local text sent=
    ((_dp_chief)) || return 0
    IFS= read -r -d '' text <"$_dp_run/events/$_dp_name"
    [[ -e $_dp_run/events/sent ]] && IFS= read -r -d '' sent <"$_dp_run/events/sent"
    [[ $text != "$sent" ]] || return 0
    printf %s "$text" >"$_dp_run/events/outgoing"
    _dp_store put "$_dp_run/events/outgoing" "events/$_dp_name" && printf %s "$text" >"$_dp_run/events/sent" &&
        _dp_note_pace "events/$_dp_name" ${#text}
}

_dp_fetch_orders() {
    local name
    ((SECONDS >= ${_dp_next_orders:=5})) && ! _dp_is_being_ended || return 0
    _dp_next_orders=$((SECONDS + (SECONDS < 60 ? 5 : 30)))
    for name in revoked "claims/$_dp_name"; do
        _dp_store get "$name" "$_dp_tmp/orders"
        case $? in 0) mv -f "$_dp_tmp/orders" "$_dp_run/$name" ;; 1) rm -f "$_dp_run/$name" ;; esac
    done
    _dp_store get peeks "$_dp_run/peeks" || : >"$_dp_run/peeks"
    _dp_send_logs
}

# The logs of running tasks, so that they can be followed from outside. The first 8 MiB of each.
_dp_send_logs() {
    local file pid tag next running=' ' stream size list=$_dp_run/jobs/$_dp_name.tasks
    ((_dp_chief)) || return 0
    for file in "$_dp_tmp"/slot.*; do
        read -r pid _ tag 2>/dev/null <"$file" && ((pid)) && running="$running$tag "
    done
    [[ $running != ' ' ]] || return 0
    if [[ $_dp_pool ]]; then list=$_dp_run/jobs/running && cat "$_dp_run"/jobs/slot.* >"$list"; fi
    while IFS= read -r -d '' next; do
        tag=${next#* _dp_tag=}
        [[ $running == *" ${tag%% *} "* ]] || continue
        eval "$next"
        for stream in "out:$_dp_out" "err:$_dp_err"; do
            file=$_dp_tree/$_dp_dir/${stream#*:} tag=logs/$_dp_tag.${stream%%:*}
            [[ -f $file && -s $file && $file -nt $_dp_run/$tag && ! -e $_dp_run/$tag.full ]] && _dp_is_due "$tag" || continue
            head -c 8388608 "$file" >"$_dp_run/$tag" && _dp_store put "$_dp_run/$tag" "$tag"
            size=$(wc -c <"$_dp_run/$tag")
            _dp_note_pace "$tag" "$size"
            ((size < 8388608)) || : >"$_dp_run/$tag.full"
        done
        _dp_answer_peek
    done <"$list"
}

# `fetch --partial` asks for a running task's files as they are.
_dp_answer_peek() {
    local tag word
    read -r tag word <"$_dp_run/peeks"
    [[ $tag == "$_dp_tag" && $word != "$_dp_last_peek" ]] || return 0
    _dp_last_peek=$word
    _dp_pack_up "results/$tag-$word.tar" "$_dp_tree/$_dp_dir" "${_dp_keep[@]}" "${_dp_saves[@]}" \
        ${_dp_out:+"$_dp_out"} ${_dp_err:+"$_dp_err"} &
}

_dp_send_last_events() {
    local deadline=$((SECONDS + 70))
    while [[ $_dp_tmp && ! -e $_dp_tmp/watchdog-gone ]] && ((SECONDS < deadline)); do PATH=$_dp_path sleep 0.02; done
    _dp_store_events
}
