# shellcheck shell=bash disable=SC2154,SC2034
# Fitting tasks that have `cpus` and `gpus` into the nodes. This is part of the dealer.
#
# Tasks start in the order of their list. If the next does not fit, later ones may pass it, but only into room that it
# would not need. So it waits for no task but those that had started when its turn came.
#
# Entries that have been read and not started are held, in one chain for each shape: cpus * 1000 + gpus.
# Owns: _dp_held*, _dp_first_held, _dp_last_held, _dp_shape, _dp_is_passing. By node: _dp_free_*. By task: _dp_shape_of,
# _dp_node_of, _dp_places_of (its GPUs), _dp_passing. By node * 1000 + place: _dp_is_in_use.

_dp_prepare_shares() {
    _dp_free_cpus=("$_dp_node_cpus") _dp_free_gpus=("$_dp_node_gpus") _dp_node_of=()
    _dp_first_held=() _dp_held=() _dp_held_time=() _dp_held_after=() _dp_last_held=() _dp_shape_of=() _dp_passing=() _dp_places_of=()
}

# Also sets $_dp_at, to the first node that has room for it.
_dp_fitting_entry() {
    for _dp_at in "${!_dp_free_cpus[@]}"; do
        if ((!_dp_free_cpus[_dp_at])) || _dp_node_rests "$_dp_at"; then continue; fi
        _dp_entry_for_node && return
        ((${#_dp_first_held[@]} && !_dp_is_through)) || break
    done
    return 1
}

_dp_entry_for_node() {
    local cpus gpus number free_cpus=${_dp_free_cpus[_dp_at]} free_gpus=${_dp_free_gpus[_dp_at]}
    while :; do
        if ! _dp_oldest_held 1000000 1000; then
            _dp_next_entry || return
            _dp_hold
            continue
        fi
        cpus=$((_dp_shape / 1000)) gpus=$((_dp_shape % 1000))
        if ((cpus <= free_cpus && gpus <= free_gpus)); then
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
        for number in "${!_dp_passing[@]}"; do
            ((_dp_node_of[number] == _dp_at)) && cpus=$((cpus - _dp_passing[number] / 1000)) gpus=$((gpus - _dp_passing[number] % 1000))
        done
        cpus=$((cpus < free_cpus ? cpus : free_cpus)) gpus=$((gpus < free_gpus ? gpus : free_gpus))
        if _dp_oldest_held "$cpus" "$gpus"; then
            _dp_is_passing=1
            _dp_release_held
            return
        fi
        ((cpus > 0)) && _dp_read_entry || return
        _dp_hold
    done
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
    local cpus=$((_dp_shape / 1000)) gpus=$((_dp_shape % 1000)) place places=''
    ((_dp_free_cpus[_dp_at] -= cpus, _dp_free_gpus[_dp_at] -= gpus))
    ((_dp_is_passing)) && _dp_passing[_dp_number]=$_dp_shape
    for ((place = 0; gpus > 0; place++)); do
        ((_dp_is_in_use[_dp_at * 1000 + place])) && continue
        _dp_is_in_use[_dp_at * 1000 + place]=1 places="$places $place" gpus=$((gpus - 1))
    done
    _dp_shape_of[_dp_number]=$_dp_shape _dp_node_of[_dp_number]=$_dp_at _dp_places_of[_dp_number]=$places
    _dp_entry="$_dp_entry _dp_cpus=$cpus _dp_its_gpus=($places)"
}

_dp_take_share_back() {
    local place shape=${_dp_shape_of[$1]} node=${_dp_node_of[$1]}
    ((_dp_free_cpus[node] += shape / 1000, _dp_free_gpus[node] += shape % 1000))
    for place in ${_dp_places_of[$1]}; do _dp_is_in_use[node * 1000 + place]=0; done
    unset "_dp_shape_of[$1]" "_dp_node_of[$1]" "_dp_places_of[$1]" "_dp_passing[$1]"
}
