# shellcheck shell=sh disable=SC2154,SC2034
# Writing to S3 from a container, with the functions of s3_read.sh. Scratch files go beside the source.

# As _s3, for a request that begins an object. S3 refuses these headers on any other.
_s3_begin() (
    _s3_sse=${_s3_encryption:+x-amz-server-side-encryption:$_s3_encryption}
    _s3_sse="$_s3_sse ${_s3_kms_key:+x-amz-server-side-encryption-aws-kms-key-id:$_s3_kms_key}"
    _s3_checked "$@"
)

# As _s3, with the checksum that Object Lock demands of a body. Other buckets do without, so an image may too.
_s3_checked() (
    if [ "$4" ] && sum=$(md5sum <"$4") && sum=$(_s3_bytes "${sum%% *}" 0 | base64); then
        _s3_md5=content-md5:$sum
    fi 2>/dev/null
    _s3 "$@"
)

store_create() {
    if _s3_has_http; then
        _s3_begin PUT "$2" '' "$1" "$1.reply" 'If-None-Match:*'
    else
        _s3_cli s3api put-object --bucket "$_s3_bucket" --key "$_s3_prefix$2" --body "$1" --if-none-match '*' \
            ${_s3_encryption:+--server-side-encryption "$_s3_encryption"} ${_s3_kms_key:+--ssekms-key-id "$_s3_kms_key"}
    fi
}

store_put() (
    if ! _s3_has_http; then
        _s3_cli s3 cp --only-show-errors "$1" "s3://$_s3_bucket/$_s3_prefix$2" \
            ${_s3_encryption:+--sse "$_s3_encryption"} ${_s3_kms_key:+--sse-kms-key-id "$_s3_kms_key"} || exit 2
        exit 0
    fi
    size=$(wc -c <"$1") || exit 2
    if [ "$size" -le $((_s3_part_mib * 1048576)) ]; then
        _s3_begin PUT "$2" '' "$1" "$1.reply" || exit 2
        exit 0
    fi
    _s3_begin POST "$2" uploads= '' "$1.reply" Content-Length:0 || exit 2
    upload=$(cat "$1.reply")
    upload=${upload#*<UploadId>}
    upload=uploadId=$(printf %s "${upload%%<*}" | od -An -vtx1 | _s3_escape)
    _s3_parts "$1" "$2" "$size" "$upload"
    status=$?
    [ "$status" = 0 ] || _s3 DELETE "$2" "$upload" '' "$1.reply"
    rm -f "$1.part" "$1.headers" "$1.reply"
    [ "$status" = 0 ] || exit 2
)

# Percent-encodes the bytes that od lists.
_s3_escape() {
    for byte in $(tr a-f A-F); do
        case $byte in
            2[DE] | 3[0-9] | [46][1-9A-F] | [57][0-9A] | 5F | 7E) _s3_bytes "$byte" 0 ;;
            *) printf %%%s "$byte" ;;
        esac
    done
}

# _s3_parts FILE KEY SIZE UPLOAD
_s3_parts() {
    number=0 parts='' _dp_heads=$1.headers
    while [ $((number * _s3_part_mib * 1048576)) -lt "$3" ]; do
        dd if="$1" of="$1.part" bs=1048576 skip=$((number * _s3_part_mib)) count="$_s3_part_mib" 2>/dev/null || return
        number=$((number + 1))
        for pause in 1 2 4 none; do
            _s3_checked PUT "$2" "partNumber=$number&$4" "$1.part" "$1.reply" && break
            [ $pause != none ] || return
            sleep $pause
        done
        tag=$(grep -i '^etag:' "$1.headers" | tr -d ' \r')
        parts="$parts<Part><PartNumber>$number</PartNumber><ETag>${tag#*:}</ETag></Part>"
    done
    echo "<CompleteMultipartUpload>$parts</CompleteMultipartUpload>" >"$1.part"
    # S3 answers 200 before it has joined the parts, so only the body tells.
    _s3 POST "$2" "$4" "$1.part" "$1.reply" && grep -q '</CompleteMultipartUploadResult>' "$1.reply"
}
