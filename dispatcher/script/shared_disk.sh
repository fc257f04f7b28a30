# shellcheck shell=bash
# Looking at files that another host may have written. helpers/shared_disk.py has the reasons: `test` may answer from
# the client's memory, and `open` asks the server.

# _dp_refresh PATH...: of a file, its size and times; of a folder, which names are in it.
_dp_refresh() {
    local path
    for path; do [[ -d $path || -f $path ]] && true <"$path"; done 2>/dev/null
    return 0
}

# _dp_reach ROOT NAME: the same for all on the way from that folder to NAME.
_dp_reach() {
    local path=$1 rest=$2/
    while [[ -d $path || -f $path ]] && true <"$path" && [[ $rest ]]; do path=$path/${rest%%/*} rest=${rest#*/}; done 2>/dev/null
    return 0
}

# _dp_is_there ROOT NAME
_dp_is_there() { [[ -e $1/$2 ]] || { _dp_reach "$1" "$2" && [[ -e $1/$2 ]]; }; }

# Whether the folder is on a disk of that kind. Appends are whole there only within one host.
_dp_is_cached_by_hosts() {
    case $(stat -f -c %T "$1" 2>/dev/null) in nfs* | fhgfs | beegfs | cifs | smb* | fuse* | v9fs | afs) ;; *) return 1 ;; esac
}
