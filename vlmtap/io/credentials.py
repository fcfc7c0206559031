"""Removes passwords and signatures from URLs, so that they stay out of stores and logs."""

import re
from urllib.parse import quote, unquote

# The signing schemes of S3, Google Cloud Storage, Alibaba OSS and Tencent COS, and common names of API keys.
_ALWAYS_SECRET = re.compile(
    r"x-(amz|goog|oss|cos|obs)-(algorithm|credential|date|expires|signedheaders|signature|signature-version"
    r"|security-token|s3session-token|content-sha256|region-set|additional-headers)"
    r"|q-(sign-algorithm|ak|sign-time|key-time|header-list|url-param-list|signature)"
    r"|(aws|oss)accesskeyid|googleaccessid|temp_url_(sig|expires|prefix)"
    r"|(access|auth|private|security)[_-]token|api[_-]?key|password"
)

# Short names such as `sig` can also say which picture is meant. They count as credentials only when the
# signature comes with another parameter of its scheme.
_SIGNATURE_COMPANIONS = {
    # Azure's shared access signatures
    "sig": re.compile(r"s(v|s|rt|p|e|t|pr|ip|r|i|dd|es|cid|[au]oid|duoid|k(oid|tid|t|e|s|v|dutid))"),
    # CloudFront, Cloud CDN, and the older schemes of S3, Google Cloud Storage and OSS
    "signature": re.compile(r"expires|policy|key-pair-id|hash-algorithm|keyname|urlprefix|accesskeyid"),
}

# A `token` is a credential if the path already names the file, as on Firebase, Supabase and GitHub.
# Elsewhere, as in /download?token=7, it may be all that tells two files apart.
_NAMES_A_FILE = re.compile(
    r"\.(jpe?g|png|gif|webp|bmp|tiff?|avif|hei[cf]|mp4|m4v|mov|mkv|webm|avi|npy|pt|safetensors"
    r"|pdf|csv|tsv|jsonl?|parquet|tar|zip|gz)$",
    re.IGNORECASE,
)

# Outside HTTP, a lone name before the @ is no secret: s3://PROFILE@BUCKET, abfs://CONTAINER@ACCOUNT.
# The last form is a password with an unescaped slash, as AWS's secret keys often have.
_USER_AND_PASSWORD = re.compile(
    r"(?:(?<=http://)|(?<=https://))[^\s/?#]*@"
    r"|(?<=://)[^\s/?#:]*:[^\s/?#]*@"
    r"|(?<=://)[^\s/?#:@\[]+:(?!\d*[/?#])[^\s@]{1,200}@",
    re.IGNORECASE,
)

# A query is matched without its URL's start, since paths can hold spaces and libraries quote paths alone.
_QUERY_IN_TEXT = re.compile(r"""\?([^\s"'<>#]*[^\s"'<>#.,:;)\]])""")

# Image proxies take another URL, percent-encoded, in their path or query.
_ENCODED_URL = re.compile(r"""https?(?:%(?:25){0,3}3A|:%2F)[^\s&?#"'<>]*[^\s&?#"'<>.,:;)\]]""", re.IGNORECASE)


def without_credentials(url: str) -> str:
    """The URL without its user, password and signature. Text that is not a URL comes back unchanged.

    Everything else keeps its spelling and order, so a URL that is signed again gives the same result.
    """
    if "://" not in url:
        return url
    url = _ENCODED_URL.sub(_redacted_encoded_url, url)
    if "@" in url:
        url = _USER_AND_PASSWORD.sub("", url)
    address, hash_sign, fragment = url.partition("#")
    path, _, query = address.partition("?")
    return path + _redacted_query(path, query) + hash_sign + fragment if query else url


def redact(text: str) -> str:
    """The message with the credentials removed from every URL in it."""
    text = _USER_AND_PASSWORD.sub("", _ENCODED_URL.sub(_redacted_encoded_url, text))
    return _QUERY_IN_TEXT.sub(
        lambda found: _redacted_query(text[max(found.start() - 16, 0) : found.start()], found[1]), text
    )


def _redacted_encoded_url(found: re.Match[str]) -> str:
    encoded, url, layers = found[0], found[0], 0
    while not url.lower().startswith(("http://", "https://")):
        if (decoded := unquote(url, errors="surrogateescape")) == url:
            return encoded
        url, layers = decoded, layers + 1
    if (public := without_credentials(url)) == url:
        return encoded
    for _ in range(layers):
        public = quote(public, safe="/" if "//" in encoded else "", errors="surrogateescape")
    return public


def _redacted_query(path: str, query: str) -> str:
    """The parameters that are not credentials, after a question mark, or nothing if there are none."""
    outer, _, inner = query.partition("?")
    # A parameter may be another URL that is not encoded, whose own query then follows.
    nested = bool(inner) and "://" in outer.rpartition("&")[2]
    queries = [part.split("&") for part in ((outer, inner) if nested else (query,))]
    names = [_name(parameter) for parameters in queries for parameter in parameters]
    secret = set(filter(_ALWAYS_SECRET.fullmatch, names))
    for signature, companion in _SIGNATURE_COMPANIONS.items():
        if signature in names and (companions := set(filter(companion.fullmatch, names))):
            secret |= {signature, *companions}
    if _NAMES_A_FILE.search(path) or (nested and _NAMES_A_FILE.search(outer)):
        secret |= {"token", "jwt"}
    kept = ([one for one in parameters if _name(one) not in secret] for parameters in queries)
    return "".join("?" + "&".join(parameters) for parameters in kept if parameters)


def _name(parameter: str) -> str:
    return unquote(parameter.partition("=")[0]).lower().removeprefix("amp;")
