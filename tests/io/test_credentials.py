from urllib.parse import quote

import pytest

from vlmtap.io.credentials import redact, without_credentials

FILE = "https://files.test/a/cat.png"
SIGNATURES = {
    "s3": "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=K%2F{n}&X-Amz-Date=2026{n}&X-Amz-Expires={n}"
    "&X-Amz-SignedHeaders=host&X-Amz-Security-Token={n}&X-Amz-Signature={n}",
    "older s3": "AWSAccessKeyId=K&Signature={n}%3D&x-amz-security-token={n}&Expires={n}",
    "gcs": "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Credential={n}&X-Goog-Date={n}&X-Goog-Signature={n}",
    "older gcs": "GoogleAccessId=me%40project&Expires={n}&Signature={n}",
    "azure": "sp=r&st={n}&se={n}&skoid={n}&spr=https&sv=2024-11-04&sr=b&sig={n}",
    "cloudfront": "Policy={n}&Signature={n}~_&Key-Pair-Id=K{n}",
    "cos": "q-sign-algorithm=sha1&q-ak=K&q-sign-time={n};9&q-header-list=&q-signature={n}",
    "token": "token={n}",
}


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
@pytest.mark.parametrize("n", [1, 2])
def test_a_url_is_the_same_however_often_it_is_signed(signature, n):
    signature = signature.format(n=n)
    assert without_credentials(f"{FILE}?{signature}") == FILE
    assert without_credentials(f"{FILE}?versionId=a%2Fb&{signature}&w=2#x") == f"{FILE}?versionId=a%2Fb&w=2#x"
    assert redact(f"cannot read {FILE}?{signature}: gone") == f"cannot read {FILE}: gone"
    assert redact(f"url: '/my cat.png?w=2&{signature}'.") == "url: '/my cat.png?w=2'."


@pytest.mark.parametrize("user", ["me:secret", "secret", ":secret", "me@corp:se@cret", "me:se/cr#et"])
def test_a_user_and_password_are_dropped(user):
    assert without_credentials(f"HTTPS://{user}@files.test:81/a@2x.png") == "HTTPS://files.test:81/a@2x.png"
    assert redact(f"http://{user}@a.test/ led to (http://{user}@b.test)") == (
        "http://a.test/ led to (http://b.test)"
    )


@pytest.mark.parametrize(
    "text",
    [
        "https://files.test/random?sig=7",
        "https://files.test/download?token=7&expires=1&sr=2",
        "https://files.test/scans?signature=7",
        "https://files.test:8080/a@2x.png?by=me@corp&&b=%7e+",
        "http://[::1]:80/a@2x.png?",
        "s3://profile@bucket/a.png",
        "abfs://container@account.test/a.png",
        "hf://datasets/me/set@main/a.png",
        "Is it a cat? Or not?",
    ],
)
def test_what_tells_files_apart_is_kept(text):
    assert without_credentials(text) == redact(text) == text


ENCODINGS = {
    "whole": lambda url: quote(url, safe=""),
    "but for slashes": quote,
    "twice": lambda url: quote(quote(url, safe=""), safe=""),
}


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("outer", ["https://proxy.test/fit?url={}&w=2", "https://proxy.test/fit/{}?w=2"])
def test_a_url_inside_another_loses_its_credentials_too(signature, encode, outer):
    public = outer.format(encode(f"{FILE}?v=1"))
    assert without_credentials(public) == public
    inner = FILE.replace("//", "//me:hush@") + "?v=1&" + signature
    first, second = (outer.format(encode(inner.format(n=n))) for n in ("hush1", "hush2"))
    assert without_credentials(first) == without_credentials(second) == public
    assert redact(f"cannot read {first} now") == f"cannot read {public} now"


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
def test_so_does_one_that_is_not_encoded(signature):
    public = f"https://proxy.test/fit?w=2&url={FILE}"
    assert without_credentials(f"{public}?{signature.format(n=1)}") == public
    assert without_credentials(f"{public}?{signature.format(n=1)}&v=1") == f"{public}?v=1"
    assert without_credentials(f"{public}?v=1&h=2") == f"{public}?v=1&h=2"


def test_a_signature_is_found_on_either_side_of_another_url():
    inner = f"url={FILE}?v=1"
    assert (
        without_credentials(f"https://proxy.test/?Expires=1&{inner}&Signature=s")
        == f"https://proxy.test/?{inner}"
    )
