# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# Which common outputs change while a task runs: its part of them, and that of any task beside it.
#
# Owns: _dp_part_began, _dp_listing_is_own, _dp_listed_size.

_dp_list_common() {
    _dp_find "$_dp_tree" "-printf '%C@ %s %p\\0'" "${_dp_common_patterns[@]}" >|"$1"
}

# One listing serves as a task's "after" and the next one's "before". Without GNU find nothing is said.
_dp_before_part() {
    _dp_part_began=$SECONDS _dp_listing_is_own=''
    ((_dp_attempt == 1)) && [[ -e $_dp_tmp/common.$_dp_slot ]] || { _dp_list_common "$_dp_tmp/common.$_dp_slot" && _dp_listing_is_own=1; }
}

_dp_report_part() {
    local PATH=$_dp_path before=$_dp_tmp/common.$_dp_slot after=$_dp_tmp/after.$_dp_slot line names='' count=0
    # Listing a large folder after each short task would cost more than the tasks.
    ((SECONDS - _dp_part_began >= _dp_listed_size / 100000)) || return 0
    if ! { _dp_list_common "$after" && LC_ALL=C sort -z "$before" "$before" "$after" | LC_ALL=C uniq -zu >|"$after.new"; }; then
        return 0
    fi
    _dp_listed_size=$(wc -c <"$after")
    mv -f "$before" "$before.old" && mv -f "$after" "$before"
    while IFS= read -r -d '' line; do
        line="${line%% *} ${line#* ./}" count=$((count + 1))
        if ((count > 100)) || [[ $line == *[[:cntrl:]]* ]]; then return 0; fi
        if [[ $_dp_listing_is_own ]] && ! grep -qaF -e " ./${line#* }" "$before.old"; then line=+$line; fi
        names=$names$'\037'${line/ .\// }
    done <"$after.new"
    _dp_event "wrote $_dp_i $names"
}
