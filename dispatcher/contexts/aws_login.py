"""Telling that AWS credentials are no longer good, and how to renew them."""

from __future__ import annotations

import shlex

from dispatcher.config import plugins

# A store that forgets temporary keys when they expire calls them unknown, as AWS does keys that were withdrawn.
_REJECTIONS = (
    "ExpiredToken",
    "ExpiredTokenException",
    "TokenRefreshRequired",
    "InvalidGrantException",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "UnrecognizedClientException",
)
_COMMANDS = {"sso": "aws sso login", "login": "aws login"}  # By botocore's name for the source of the credentials.


def is_at_fault(error: Exception) -> bool:
    """Whether the SDK could get no credentials, or a service turned them down."""
    sdk = plugins.require("botocore.exceptions", "aws")
    if isinstance(error, sdk.ClientError):
        code = error.response.get("Error", {}).get("Code")
        # The reply to a HEAD has no body to say ExpiredToken in.
        return code in _REJECTIONS or (code, error.operation_name) == ("400", "HeadObject")
    of_a_source = (
        sdk.SSOError,
        sdk.LoginError,
        sdk.TokenRetrievalError,
        sdk.CredentialRetrievalError,
        sdk.NoCredentialsError,
        sdk.PartialCredentialsError,
        sdk.RefreshWithMFAUnsupportedError,
    )
    return isinstance(error, of_a_source) or (type(error) is RuntimeError and "are still expired" in str(error))


def is_being_edited(error: Exception) -> bool:
    """What a profile that has worked looks like half way through its renewal."""
    sdk = plugins.require("botocore.exceptions", "aws")
    return isinstance(error, (sdk.ProfileNotFound, sdk.ConfigParseError))


def how_to_renew(source: str, profile: str | None) -> str:
    if source == "env":
        return "the keys come from the environment, which no login can reach: export new ones and run it again"
    if source in _COMMANDS:
        option = f" --profile {shlex.quote(profile)}" if profile else ""
        return f"run `{_COMMANDS[source]}{option}`"
    return "run `aws sso login` or `aws login`, or give the profile new keys (remote_profile.profile chooses it)"
