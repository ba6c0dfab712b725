"""Plain words for what goes wrong with an address on the Hugging Face Hub. No request is made."""

import os
import re

_PAGE = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>(?:(?:datasets|spaces)/)?"
    r"[\w.-]+/[\w.-]+)(?:/(?:tree|blob)/(?P<revision>[^/?#]+)(?P<inside>/[^?#]*)?)?/?(?:[?#].*)?"
)
_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@.+)?")
_FILE_SUFFIX = re.compile(r"\.(safetensors|pth?|ckpt|bin|zip|tar|json)$", re.IGNORECASE)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# By the names of huggingface_hub's errors, which need not be installed.
_CAUSES = {
    "GatedRepoError": f"the model is gated: accept its terms on its page, then {_LOG_IN}",
    "RepositoryNotFoundError": f"the Hub has no such repository. If it is private, {_LOG_IN}",
    "RevisionNotFoundError": "the repository has no such branch, tag or commit",
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set; unset it, or give a downloaded folder",
}
_STATUSES = {
    401: f"the Hub refused the token; {_LOG_IN}",
    403: f"the Hub refused access (403). Check the name; if the model is private, {_LOG_IN}",
    404: "the Hub has no such repository, revision or file",
}


def misspelling(path: str) -> str | None:
    """What to write instead of a model's page, or of an ``hf://`` address without an owner."""
    if re.fullmatch(r"hf://[^/]*/?", path):
        return "a model on the Hub is written hf://OWNER/MODEL, as in hf://openai-community/gpt2"
    if not (page := _PAGE.fullmatch(path)) or os.path.lexists(path):
        return None
    revision = "" if page["revision"] in (None, "main") else f"@{page['revision']}"
    address = f"hf://{page['repository']}{revision}{(page['inside'] or '').rstrip('/')}"
    return f"this is a web page. For the weights, write {address}"


def hint(missing: str) -> str:
    """A sentence to add for a missing local path that looks like the name of a model."""
    name = _NAME.fullmatch(missing.removesuffix("/"))
    if not name or _FILE_SUFFIX.search(name[0]) or os.path.lexists(name["owner"]):
        return ""
    return f". For a model on the Hugging Face Hub, write hf://{name[0]}"


def cause_of(error: BaseException) -> str | None:
    """None unless huggingface_hub raised it, or what led to it."""
    for each in (error, error.__cause__):
        if type(each).__module__.startswith("huggingface_hub"):
            status = getattr(getattr(each, "response", None), "status_code", 0)
            return _CAUSES.get(type(each).__name__) or _STATUSES.get(status)
    return None
