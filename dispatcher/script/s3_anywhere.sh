# shellcheck shell=sh disable=SC2154,SC2030,SC2031
# What s3_read.sh needs on hosts without a container role, and in images without curl.

_s3_web_identity() {
    url=${AWS_ENDPOINT_URL_STS:-https://sts.$_s3_region.amazonaws.com}
    url="${url%/}/?Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleSessionName=dispatcher"
    _s3_ask GET "$url&RoleArn=$AWS_ROLE_ARN&WebIdentityToken=$(cat "$AWS_WEB_IDENTITY_TOKEN_FILE")" Accept:text/xml
}

_s3_instance_role() {
    [ "$AWS_EC2_METADATA_DISABLED" != true ] || return
    export no_proxy=\*
    url=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254} token=X-aws-ec2-metadata-token
    token=$token:$(_s3_ask PUT "${url%/}/latest/api/token" $token-ttl-seconds:60)
    url=${url%/}/latest/meta-data/iam/security-credentials/
    v=$(_s3_ask GET "$url" "$token") && _s3_ask GET "$url$v" "$token"
}

_s3_fail() {
    echo "dispatcher: S3: $1" >&2
    case $1 in *AccessDenied*) echo "the job's role needs s3:GetObject, s3:PutObject and s3:ListBucket" >&2 ;; esac
    return 2
}

# In an image with neither curl nor Python, the AWS CLI does it all.
_s3_has_http() { command -v curl || command -v python3; } >/dev/null

_s3_cli() {
    v=$(aws --region "$_s3_region" --endpoint-url "$_s3_scheme://${_s3_host#"$_s3_bucket."}" "$@" \
        ${_s3_payer:+--request-payer requester} 2>&1) && return
    case $v in *NoSuchKey* | *PreconditionFailed*) return 1 ;; esac
    _s3_fail "$v"
}

_s3_has_http || store_get() { _s3_cli s3api get-object --bucket "$_s3_bucket" --key "$_s3_prefix$1" "$2"; }
