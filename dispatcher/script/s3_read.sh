# shellcheck shell=sh disable=SC2154,SC2030,SC2031
# Reading from S3 in a container. Requests are signed here (Signature Version 4), because curl can sign
# for S3 only from 7.87 on, which many images predate. Secrets pass through built-ins and pipes alone.
# All of this is part of a job's command, which has little room: hence the short names.

# _s3_bytes HEX MASK: the bytes, each XORed with the mask.
_s3_bytes() {
    hex=$1 out=
    while [ "$hex" ]; do
        rest=${hex#??}
        n=$((0x${hex%"$rest"} ^ $2)) hex=$rest
        out=$out\\0$((n / 64))$((n / 8 % 8))$((n % 8))
    done
    printf %b "$out"
}

# _s3_hmac TEXT: replaces $key by the text's HMAC under it.
_s3_hmac() {
    while [ ${#key} -lt 128 ]; do key=${key}00; done
    sum=$({ _s3_bytes "$key" 54; printf %s "$1"; } | sha256sum)
    sum=$({ _s3_bytes "$key" 92; _s3_bytes "${sum%% *}" 0; } | sha256sum)
    key=${sum%% *}
}

# _s3_ask METHOD URL HEADER: the body of a reply that is a success.
_s3_ask() {
    v=$(_dp_silence=10 _dp_http "$1" "$2" '' /dev/stdout "$3") && [ "${v%200}" != "$v" ] && printf %s "${v%200}"
}

_s3_field() { v=${json#*\""$1"\"}; printf %s "${v%%\"*}"; }

# Sets $id, $token and the day's $key from the environment, a web identity, the container's role or the instance's.
_s3_login() {
    id=$AWS_ACCESS_KEY_ID key=$AWS_SECRET_ACCESS_KEY token=$AWS_SESSION_TOKEN json='' name=Token
    if [ -z "$id" ]; then
        url=$AWS_CONTAINER_CREDENTIALS_RELATIVE_URI
        url=${url:+http://169.254.170.2$url}
        if [ "$AWS_WEB_IDENTITY_TOKEN_FILE" ]; then
            json=$(_s3_web_identity) name=SessionToken
        elif [ "${url:=$AWS_CONTAINER_CREDENTIALS_FULL_URI}" ]; then
            token=$AWS_CONTAINER_AUTHORIZATION_TOKEN v=$AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE
            [ -z "$v" ] || token=$(cat "$v")
            json=$(export no_proxy=\*; _s3_ask GET "$url" "Authorization:$token")
        else
            json=$(_s3_instance_role)
        fi
        # JSON and XML both become "name"value".
        json=$(printf %s "$json" | tr -d ' :\134\n' | tr -s '<>"' '"')
        case $json in
            *SecretAccessKey*) id=$(_s3_field AccessKeyId) key=$(_s3_field SecretAccessKey) token=$(_s3_field $name) ;;
            *) echo 'dispatcher: the job has no AWS credentials: give it a role' >&2; return 1 ;;
        esac
    fi
    if [ ${#key} -gt 60 ]; then
        key=$(printf %s "AWS4$key" | sha256sum | tr -d ' -')
    else
        key=$(printf %s "AWS4$key" | od -An -vtx1 | tr -d ' \n')
    fi
    for v in "${now%T*}" "$_s3_region" s3 aws4_request; do _s3_hmac "$v"; done
}

# _s3 METHOD KEY QUERY BODY OUTPUT [HEADER]: 0 for success, 1 if absent or present, else 2.
# s3_write.sh may give further headers to sign in $_s3_md5 and $_s3_sse. All must be in the order of their names.
_s3() (
    now=$(date -u +%Y%m%dT%H%M%SZ) saved=$DISPATCHER_SCRATCH/s3 minute=
    # A role's credentials are replaced well before they expire, so they are good for a minute.
    read -r minute id key token 2>/dev/null <"$saved"
    if [ "$minute" != "${now%???}" ]; then
        _s3_login && v=$(mktemp "$saved.XXXXXX") || exit 2
        printf '%s\n' "${now%???} $id $key $token" >"$v" && mv "$v" "$saved"
    fi
    path=$_s3_path$2 scope=${now%T*}/$_s3_region/s3/aws4_request
    sum=$(sha256sum <"${4:-/dev/null}") || exit 2
    body=${sum%% *} names=
    headers="$_s3_md5 host:$_s3_host x-amz-content-sha256:$body x-amz-date:$now"
    headers="$headers ${_s3_payer:+x-amz-request-payer:requester} ${token:+x-amz-security-token:$token} $_s3_sse"
    for v in $headers; do names=${names:+$names;}${v%%:*}; done
    # shellcheck disable=SC2086
    sum=$({ printf '%s\n' "$1" "$path" "$3" $headers '' "$names"; printf %s "$body"; } | sha256sum)
    _s3_hmac "AWS4-HMAC-SHA256
$now
$scope
${sum%% *}"
    # shellcheck disable=SC2086
    code=$(_dp_http "$1" "$_s3_scheme://$_s3_host$path${3:+?$3}" "$4" "$5" $headers ${6:+"$6"} \
        "Authorization:AWS4-HMAC-SHA256 Credential=$id/$scope,SignedHeaders=$names,Signature=$key") || code=failed
    # Some versions of curl make no file for an empty reply.
    case $1$code in *200 | *204) : >>"$5"; exit ;; GET404 | PUT412) rm -f "$5"; exit 1 ;; esac
    _s3_fail "$1 $path: $code $(grep -aos '<Code>[A-Za-z]*</Code>' "$5")"
    rm -f "$5" "$saved"
    exit 2
)

_s3_fail() { echo "dispatcher: S3: $1" >&2; }

store_get() { _s3 GET "$1" '' '' "$2"; }
