# shellcheck shell=bash disable=SC2154,SC2034
# Running each task in an Apptainer or Singularity image. The runner stays outside.
#
# container.py sets $_dp_image, $_dp_image_file for a URI, and the arrays _dp_options, _dp_binds and _dp_passed.

_dp_eval=_dp_in_container

# After the user's set-up, which may load the program as a module.
_dp_open_container() {
    local folder
    [[ $_dp_image ]] || _dp_die "container: the image is a variable that has no value on $HOSTNAME"
    # A PATH in `envs` may be meant for the image alone.
    [[ $PATH == *"$_dp_node_path"* ]] || PATH=$PATH:$_dp_node_path
    _dp_apptainer=$(type -P apptainer || type -P singularity) ||
        _dp_die "container: neither apptainer nor singularity is on PATH on $HOSTNAME; load it in module_list, or put its folder on PATH in prepend_script"
    if [[ $_dp_image_file ]]; then
        _dp_get_image "$_dp_run/$_dp_image_file"
        _dp_image=$_dp_run/$_dp_image_file
    elif [[ $_dp_image != /* ]]; then
        [[ -e $_dp_tree/$_dp_image || $_dp_image != *:* ]] ||
            _dp_die "container: there is no file $_dp_image; for an image in a registry, write docker://$_dp_image"
        _dp_image=$_dp_tree/$_dp_image
    fi
    [[ -e $_dp_image ]] ||
        _dp_die "container: $_dp_image does not exist on $HOSTNAME; give its path there, or list it in forward_common_files"
    for folder in "$_dp_tree" "${_dp_binds[@]}"; do _dp_bind "$folder"; done
    if ((_dp_has_gpus)); then
        if [[ -e /dev/kfd && ! -e /dev/nvidiactl ]]; then _dp_options+=(--rocm); else _dp_options+=(--nv); fi
    fi
}

# Apptainer's own processes are in the task's group. Those that mount the image (before 1.4.5, without privileges) are
# needed by a task that is told to save its work. Its relays would pass the signal on, and many programs take a second
# one as the order to quit without saving.
_dp_signal_group() {
    local file line name pid members=() relays=()
    [[ $1 != KILL && -r /proc/$$/stat ]] || { kill "-$1" -- "-$2" 2>/dev/null; return; }
    for file in /proc/[0-9]*/stat; do
        read -r line 2>/dev/null <"$file" || continue
        name=${line#*(} name=${name%)*} line=${line##*) } line=${line#* * }
        [[ ${line%% *} == "$2" ]] || continue
        pid=${file//[!0-9]/}
        case $pid:$name in
            *:squashfuse* | *:fuse2fs | *:fuse-overlayfs | *:gocryptfs) ;;
            "$2":starter | "$2":starter-suid | *:appinit | *:sinit) relays+=("$pid") ;;
            *) members+=("$pid") ;;
        esac
    done
    ((${#members[@]})) || members=("${relays[@]}")  # Nothing has started inside yet.
    kill "-$1" "${members[@]}" 2>/dev/null
}

# --bind would split a path at a comma or a colon.
_dp_bind() {
    local quoted=${1//\"/\"\"}
    if [[ $1 == *[,:\\]* ]]; then
        _dp_options+=(--mount "type=bind,\"source=$quoted\",\"destination=$quoted\"")
    else
        _dp_options+=(--bind "$1")
    fi
}

# One job pulls, and the others wait for it. If it dies, they contend for the next turn, so no lock is ever broken.
_dp_get_image() {
    local turn=0 puller status
    PATH=$_dp_path mkdir -p "${1%/*}"
    until _dp_is_there "$_dp_run" "$_dp_image_file"; do
        if (set -C; echo "$_dp_name" >"$1.$turn") 2>/dev/null; then
            # In the background, as a trap does not interrupt a command.
            "$_dp_apptainer" --quiet pull "$1.$turn.part" "$_dp_image" </dev/null 192<&- 193<&- &
            wait $! && PATH=$_dp_path mv -f "$1.$turn.part" "$1" && return
            status=$?
            echo failed >|"$1.$turn"
            _dp_die "container: pulling $_dp_image gave status $status. If the nodes have no network, pull it yourself and give its path"
        fi
        _dp_is_there "$_dp_run" "$_dp_image_file.$turn" || _dp_die "container: cannot write in ${1%/*}"
        read -r puller <"$1.$turn"
        if _dp_is_pulling "$puller" "$1.$turn"; then PATH=$_dp_path sleep 1; else turn=$((turn + 1)); fi
    done
}

# _dp_is_pulling JOB TURN_FILE
_dp_is_pulling() {
    local PATH=$_dp_path
    [[ $1 != failed ]] || return
    [[ $1 != "$_dp_name" ]] || ((_dp_replicated)) || return  # This very job, before a requeue.
    [[ ! $1 || $(tail -n 1 "$_dp_run/events/$1" 2>/dev/null) != *' exit '* ]] || return
    [[ $(find "$2" "$_dp_run/logs/$1.beat" -mmin -3 2>/dev/null) ]]
}

# In the task's own shell, in its folder. Variables go in on standard input: that keeps them off command lines, as
# they are, and above the image's own.
_dp_in_container() {
    local name script='' here
    for name in "${_dp_passed[@]}" "${!DISPATCHER_@}" "${!DPDISPATCHER_@}" CUDA_VISIBLE_DEVICES ${_dp_cpus:+OMP_NUM_THREADS}; do
        [[ ${!name+set} ]] && _dp_quote "${!name}" && script="${script}export $name=$_dp_quoted"$'\n'
    done
    here=$(pwd -P)
    [[ $here/ == "$_dp_tree"/* ]] || _dp_bind "$here"  # The folder is a link, or lies behind one.
    _dp_quote "$PWD"
    script="$script$_dp_search_paths"$'\n'"cd $_dp_quoted || exit"$'\n'
    _dp_quote "$_dp_errors"
    _dp_quote "_dp_errors=$_dp_quoted"$'\n'"$_dp_strict_functions"$'\n'"${_dp_steps[_dp_step]}"
    script="${script}if command -v bash >/dev/null; then exec bash $_dp_pipefail pipefail -c $_dp_quoted </dev/null"
    script="$script; else exec sh -c $_dp_quoted </dev/null; fi"
    exec "$_dp_apptainer" --quiet exec "${_dp_options[@]}" --pwd / "$_dp_image" sh -s <<<"$script"
}

# For any sh.
_dp_quote() {
    local quote="'" escaped="'\"'\"'"
    _dp_quoted=${1//$quote/$escaped}
    _dp_quoted=$quote$_dp_quoted$quote
}
