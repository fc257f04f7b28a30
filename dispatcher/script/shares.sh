# shellcheck shell=bash disable=SC2154,SC2034
# Fitting tasks that have `cpus` and `gpus` into the node. This is part of the dealer.
#
# Tasks start in the order of their list. If the next does not fit, later ones may pass it, but only into room that it
# would not need. So it waits for no task but those that had started when its turn came.
#
# Entries that have been read and not started are held, in one chain for each shape: cpus * 1000 + gpus.
# Owns: _dp_free_*, _dp_held*, _dp_first_held, _dp_last_held, _dp_shape, _dp_shape_of, _dp_*passing, _dp_device_user.

_dp_prepare_shares() {
    _dp_devices=()
    ((_dp_node_gpus)) && _dp_find_devices "$_dp_node_gpus"
    ((_dp_node_gpus <= ${#_dp_devices[@]})) || _dp_node_gpus=${#_dp_devices[@]}
    _dp_free_cpus=$_dp_node_cpus _dp_free_gpus=$_dp_node_gpus
    _dp_first_held=() _dp_held=() _dp_held_time=() _dp_held_after=() _dp_last_held=() _dp_shape_of=() _dp_passing=() _dp_device_user=()
}

_dp_fitting_entry() {
    local cpus gpus shape
    while ((_dp_free_cpus)); do
        if ! _dp_oldest_held 1000000 1000; then
            _dp_next_entry || return
            _dp_hold
            continue
        fi
        cpus=$((_dp_shape / 1000)) gpus=$((_dp_shape % 1000))
        if ((cpus <= _dp_free_cpus && gpus <= _dp_free_gpus)); then
            _dp_passing=() _dp_is_passing=0
            _dp_release_held
            return
        fi
        if _dp_is_gone "${_dp_first_held[_dp_shape]}"; then
            _dp_release_held
            continue
        fi
        if ((!_dp_busy)); then
            _dp_cannot_deal "a task needs $gpus GPUs, and CUDA_VISIBLE_DEVICES gives this job $_dp_node_gpus"
            return 1
        fi
        cpus=$((_dp_node_cpus - cpus)) gpus=$((_dp_node_gpus - gpus))
        for shape in "${_dp_passing[@]}"; do cpus=$((cpus - shape / 1000)) gpus=$((gpus - shape % 1000)); done
        cpus=$((cpus < _dp_free_cpus ? cpus : _dp_free_cpus)) gpus=$((gpus < _dp_free_gpus ? gpus : _dp_free_gpus))
        if _dp_oldest_held "$cpus" "$gpus"; then
            _dp_is_passing=1
            _dp_release_held
            return
        fi
        ((cpus > 0)) && _dp_read_entry || return
        _dp_hold
    done
    return 1
}

# _dp_oldest_held CPUS GPUS: sets $_dp_shape to that of the first entry that needs no more.
_dp_oldest_held() {
    local shape
    _dp_shape=0
    for shape in "${!_dp_first_held[@]}"; do
        ((shape / 1000 <= $1 && shape % 1000 <= $2)) || continue
        ((!_dp_shape || _dp_first_held[shape] < _dp_first_held[_dp_shape])) && _dp_shape=$shape
    done
    ((_dp_shape))
}

_dp_hold() {
    local shape=$((_dp_task_cpus * 1000 + _dp_task_gpus))
    _dp_held[_dp_position]=$_dp_entry _dp_held_time[_dp_position]=$_dp_expected
    if [[ ${_dp_first_held[shape]} ]]; then
        _dp_held_after[_dp_last_held[shape]]=$_dp_position
    else
        _dp_first_held[shape]=$_dp_position
    fi
    _dp_last_held[shape]=$_dp_position
}

_dp_release_held() {
    _dp_position=${_dp_first_held[_dp_shape]}
    _dp_entry=${_dp_held[_dp_position]} _dp_expected=${_dp_held_time[_dp_position]}
    _dp_first_held[_dp_shape]=${_dp_held_after[_dp_position]}
    [[ ${_dp_first_held[_dp_shape]} ]] || unset "_dp_first_held[$_dp_shape]"
    unset "_dp_held[$_dp_position]" "_dp_held_time[$_dp_position]" "_dp_held_after[$_dp_position]"
}

_dp_give_share() {
    local cpus=$((_dp_shape / 1000)) gpus=$((_dp_shape % 1000)) device devices=''
    _dp_free_cpus=$((_dp_free_cpus - cpus)) _dp_free_gpus=$((_dp_free_gpus - gpus))
    _dp_shape_of[_dp_number]=$_dp_shape
    ((_dp_is_passing)) && _dp_passing[_dp_number]=$_dp_shape
    for ((device = 0; gpus > 0; device++)); do
        [[ ${_dp_device_user[device]} ]] && continue
        _dp_device_user[device]=$_dp_number devices=$devices,${_dp_devices[device]} gpus=$((gpus - 1))
    done
    printf -v devices %q "${devices#,}"
    _dp_entry="$_dp_entry _dp_cpus=$cpus _dp_device=$devices"
}

_dp_take_share_back() {
    local device shape=${_dp_shape_of[$1]}
    _dp_free_cpus=$((_dp_free_cpus + shape / 1000)) _dp_free_gpus=$((_dp_free_gpus + shape % 1000))
    unset "_dp_shape_of[$1]" "_dp_passing[$1]"
    for device in "${!_dp_device_user[@]}"; do
        [[ ${_dp_device_user[device]} == "$1" ]] && unset "_dp_device_user[$device]"
    done
}

# In the task's own shell.
_dp_export_share() {
    export DISPATCHER_CPUS=$_dp_cpus OMP_NUM_THREADS=${OMP_NUM_THREADS:-$_dp_cpus}
    if ((_dp_node_gpus)); then export CUDA_VISIBLE_DEVICES=$_dp_device; fi
}
