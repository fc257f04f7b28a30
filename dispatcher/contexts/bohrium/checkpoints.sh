# shellcheck shell=bash disable=SC2154,SC2034
# Checkpoints on Bohrium, where a job can send nothing itself. It keeps a whole copy where the platform finds it.
#
# $_dp_run/checkpoints/TAG has the files, their modes and times, and their checksums. The platform returns it when the
# job ends, or puts it back when it starts the job again. The driver hands it to the next job as restore/TAG.
# store_checkpoints.sh decides when a copy is due.

_dp_is_still_whole=:

_dp_store_checkpoints() (
    PATH=$_dp_path new=$_dp_run/copying/$_dp_tag copy=$_dp_run/checkpoints/$_dp_tag
    # A link takes no time, but would change with a file that the task is still going to write.
    [[ -e $_dp_tmp/saves.$_dp_slot ]] && _dp_place=_dp_copy
    [[ $(_dp_list_checkpoints) ]] || exit 1
    rm -rf "$new" "$new.old"
    if ! { _dp_gather "copying/$_dp_tag/files" "$_dp_dir" "${_dp_saves[@]}" "${_dp_keep[@]}" && [[ -d $new ]] && $_dp_is_still_whole; }; then
        rm -rf "$new"
        exit 1
    fi
    _dp_find "$new/files" '-exec stat -c %a:%Y:%n {} +' . >"$new/attributes"
    [[ ! -e $copy ]] || mv "$copy" "$new.old" || exit
    mv "$new" "$copy" || exit
    rm -rf "$new.old"
    _dp_sum_copy "$copy" >"$copy/sums"
)

_dp_sum_copy() { _dp_find "$1" '-exec cksum {} +' files attributes | LC_ALL=C sort; }

_dp_drop_checkpoints() {
    local PATH=$_dp_path
    while [[ -e $_dp_tmp/storing.$_dp_slot ]]; do sleep 0.1; done
    rm -rf "$_dp_run/checkpoints/$_dp_tag"
}

_dp_restore_checkpoints() (
    while IFS= read -r -d '' entry; do
        [[ $entry == *_dp_saves=* ]] && eval "$entry" && [[ $_dp_saves ]] || continue
        [[ -e $_dp_run/tags/$_dp_tag ]] && continue
        copy=$_dp_run/checkpoints/$_dp_tag
        # The platform may have been copying it off the node as that went, or as a newer one took its place.
        if [[ -d $copy ]] && ! [[ -s $copy/sums && $(<"$copy/sums") == "$(_dp_sum_copy "$copy")" ]]; then
            _dp_event "warn the platform's copy of the checkpoint of $_dp_dir is not whole, and is not used"
            rm -rf "$copy"
        fi
        [[ -d $copy ]] || copy=$_dp_run/restore/$_dp_tag
        [[ ! -d $copy/files ]] || _dp_put_back "$copy" || exit
        rm -rf "$_dp_run/restore/$_dp_tag"
    done <"$_dp_run/jobs/$_dp_name.tasks"
)

# _dp_put_back COPY. Files of an older checkpoint may have come as inputs, or with a finished step.
_dp_put_back() {
    local file line mode time
    ((_dp_shared)) || _dp_find "$_dp_tree/$_dp_dir" -print0 "${_dp_saves[@]}" | while IFS= read -r -d '' file; do
        _dp_is_the_jobs "$_dp_dir/$file" || rm -f "$_dp_tree/$_dp_dir/$file"
    done
    cp -Rf "$1/files/." "$_dp_tree" || return
    while IFS= read -r line; do
        mode=${line%%:*} line=${line#*:} time=${line%%:*} file=$_dp_tree/${line#*:}
        [[ -f $file ]] && touch -d "@$time" "$file" && chmod "$mode" "$file"
    done <"$1/attributes"
    return 0
}
