import httpx

TOKEN = "correct-horse-battery-staple"
SERVICE_TOKEN = "a-narrower-token-for-services"


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def http_client(url, **options):
    # Loading the certificates, which plain HTTP has no use for, is slow.
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False, **options)


def body_of(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def problem(response, status, name):
    """Check that the response is this problem, in the form of RFC 9457, and return its body."""
    found = body_of(response, status)
    assert response.headers["content-type"] == "application/problem+json"
    assert (found["type"], found["status"]) == (f"urn:driftway:{name}", status), found
    assert found["title"] and found["detail"]
    return found
