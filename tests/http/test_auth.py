"""Tokens, the file that lists them, and what a server refuses to start with."""

import hashlib
import re
import subprocess
import sys
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from starlette.responses import JSONResponse

from sagaflow_mcp.console import hosting
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.server.auth import Auth, Jwt
from tests.console import shop as shop_module
from tests.console.shop import Shop
from tests.console.support import serving
from tests.http.support import AUTH, agent, caller, receipt, token

KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
ISSUER = {"issuer": "https://issuer.example", "audience": "shop"}
SECRET = "planted-0123456789abcdef"


def pem(key):
    public = key.public_key()
    return public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def signed(key=KEY, algorithm="ES256", **changes):
    claims = {"iss": ISSUER["issuer"], "aud": "shop", "sub": "assistant", "tenant": "north", "exp": time.time() + 900}
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    load = jwt.Key.from_secret if algorithm == "HS256" else jwt.Key.load
    return jwt.encode(claims, key and load(key, algorithm), algorithm, headers={"kid": "one"})


async def test_a_jwt_gives_tenant_actor_and_role_through_the_issuers_published_keys(serve):
    key = {**jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True), "kid": "one"}

    async def issuer(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse({"keys": [key]})(scope, receive, send)

    async with serving(issuer) as port:
        settings = Jwt(**ISSUER, jwks_url=f"http://127.0.0.1:{port}/keys", role_claim="realm.roles")
        url = await serve(auth=Auth(jwt=settings, url="https://shop.example"))
        async with agent(url, signed()) as one:
            path = f"api/steps/{receipt(await one.call_tool('charge', {'invoice': 1, 'cents': 5}))['step_id']}"
        approver = {"realm": {"roles": ["staff", "approver"]}}
        for bearer, status in [
            (signed(), 403),
            (signed(role="approver", realm={"roles": "not-approver"}), 403),
            (signed(OTHER_KEY, **approver), 401),
            (signed(tenant="south", **approver), 404),
            (signed(**approver), 200),
        ]:
            async with caller(url, bearer) as web:
                assert (shown := await web.get(path)).status_code == status
    assert (shown.json()["tenant"], shown.json()["actor"]) == ("north", "assistant")
    async with caller(url) as web:
        metadata = (await web.get(".well-known/oauth-protected-resource/mcp")).json()
    assert metadata["authorization_servers"] == [ISSUER["issuer"]]


async def test_a_jwt_that_is_wrong_in_any_way_is_refused(caplog):
    auth = Auth(jwt=Jwt(**ISSUER, public_key=pem(KEY)))
    assert (await auth.verify_token(signed())).subject == "assistant"
    changes = [{name: None} for name in ("exp", "iss", "aud", "sub", "tenant")]
    changes += [{"exp": 1}, {"nbf": time.time() + 900}, {"iss": "https://issuer"}, {"aud": "other"}]
    changes += [{"tenant": tenant} for tenant in ("", " ", ["north"], True, "a\nb")]
    wrong = [signed(**change) for change in changes]
    wrong += [signed(OTHER_KEY), signed(None, "none"), signed(pem(KEY), "HS256"), "", "a.b.c", "é"]
    for bearer in wrong:
        assert await auth.verify_token(bearer) is None, bearer
    assert "its claim 'tenant'" in caplog.text and wrong[0] not in caplog.text


@pytest.mark.filterwarnings("error::DeprecationWarning")
async def test_a_public_key_of_any_kind_admits_only_its_own_tokens():
    keys = {"ES256": KEY, "EdDSA": ed25519.Ed25519PrivateKey.generate()}
    keys["RS256"] = keys["PS384"] = rsa.generate_private_key(65537, 2048)
    for trusted in keys.values():
        auth = Auth(jwt=Jwt(**ISSUER, public_key=pem(trusted)))
        for algorithm, key in keys.items():
            assert bool(await auth.verify_token(signed(key, algorithm))) == (key is trusted), algorithm


async def test_a_file_gives_tokens_by_value_by_variable_or_by_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", f"{SECRET}2")
    hashed = hashlib.sha256(f"{SECRET}3".encode()).hexdigest()
    entries = [f'token = "{SECRET}1"', 'env = "SHOP_TOKEN"', f'sha256 = "{hashed}"']
    text = "".join(f'[[tokens]]\nactor = "a{n}"\n{entry}\n' for n, entry in enumerate(entries, 1))
    (tmp_path / "auth.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    auth = Auth.load(tmp_path / "auth.toml")
    assert [(await auth.verify_token(f"{SECRET}{n}")).subject for n in (1, 2, 3)] == ["a1", "a2", "a3"]
    assert await auth.verify_token(hashed) is None and SECRET not in repr(auth)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "nobody could call"),
        ("\n[[tokens", "line 2|end of document"),
        ('[[tokens]]\nactor = "a"\ntoken = "short"', "16 or more"),
        ('[[tokens]]\nactor = "a"\nenv = "NOT_SET_ANYWHERE"', "NOT_SET_ANYWHERE"),
        ('[[tokens]]\nactor = "a"', "exactly one of"),
        (f'[[tokens]]\nactor = "a"\ntoken = "{SECRET}"\nrole = "admin"', r"tokens\[0\].role"),
        (f'[[tokens]]\nactor = "a"\ntoken = "{SECRET}"\ntennant = "north"', "tennant"),
        (f'[[tokens]]\nactor = "a"\ntoken = "{SECRET}"\n' * 2, "same token"),
        ('[jwt]\nissuer = "i"\naudience = "a"\njwks_url = "http://issuer.example"', "must be https"),
        ('[jwt]\nissuer = "i"\naudience = "a"\npublic_key = "nonsense"', "PEM"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_secrets(tmp_path, text, said):
    (tmp_path / "auth.toml").write_text(text)
    with pytest.raises(UsageError, match=said) as raised:
        Auth.load(tmp_path / "auth.toml")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "shop.example", "localhost.example"])
def test_serving_beyond_loopback_needs_authentication(shop, host):
    with pytest.raises(UsageError, match="without authentication"):
        shop.flow.http_app(host=host)  # builds the app, and binds nothing
    assert shop.flow.http_app(host=host, auth=AUTH).routes


def test_a_port_in_use_is_named(shop):
    with hosting.listen("127.0.0.1", 0) as taken, pytest.raises(UsageError, match="Cannot listen on 127"):
        shop.flow.run("streamable-http", port=taken.getsockname()[1])


async def test_without_authentication_there_is_no_console_and_no_api(serve):
    async with caller(await serve()) as web:
        assert [(await web.get(path)).status_code for path in ("console/", "api/inbox", "health")] == [404, 404, 200]
        assert (await web.post("mcp", json={}, headers={"Host": "other.example"})).status_code == 421


async def test_behind_a_proxy_it_answers_to_its_public_address_only(serve):
    url = await serve(auth=Auth(tokens=AUTH.tokens, url="https://shop.example"))
    public = {"Host": "shop.example", "Origin": "https://shop.example"}
    async with caller(url, token("north", "approver")) as web:
        signed_in = await web.post("console/sign-in", data={"token": token("north", "approver")}, headers=public)
        assert "Secure" in signed_in.headers["set-cookie"]
        for change, status in (({}, 400), ({"Host": "other.example"}, 421), ({"Origin": "https://other.example"}, 403)):
            for path in ("mcp", "api/undo"):
                assert (await web.post(path, json={}, headers=public | change)).status_code == status


async def test_health_says_when_the_journal_is_away(tmp_path):
    (tmp_path / "journal.db").write_text("not a database " * 100)
    app = Shop(tmp_path, str(tmp_path / "journal.db")).flow.http_app(auth=AUTH)
    async with serving(app) as port, caller(f"http://127.0.0.1:{port}") as web:
        health = await web.get("health")
    assert (health.status_code, health.json()) == (503, {"status": "journal_unavailable"})


async def test_an_adopted_servers_own_verifier_guards_the_api_too(tmp_path, journal):
    class Verifier:
        async def verify_token(self, token):
            role, scope = token.split(":")
            return AccessToken(token=token, client_id="app", scopes=[scope], claims={"role": role})

    settings = AuthSettings(issuer_url=ISSUER["issuer"], resource_server_url=None, required_scopes=["shop"])
    shop = Shop(tmp_path, journal, server=MCPServer("shop", token_verifier=Verifier(), auth=settings))
    async with serving(shop.flow.http_app()) as port:
        for bearer, status in (("approver:shop", 200), ("approver:other", 401), ("agent:shop", 403)):
            async with caller(f"http://127.0.0.1:{port}", bearer) as web:
                assert (await web.get("api/inbox")).status_code == status


async def test_run_serves_until_it_is_told_to_stop(shop, tmp_path, journal):
    (tmp_path / "auth.toml").write_text(f'[[tokens]]\nactor = "assistant"\ntoken = "{SECRET}"')
    command = [sys.executable, shop_module.__file__, str(tmp_path), journal, str(tmp_path / "auth.toml")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            async with agent(re.search(r"(http\S+)/mcp", server.stderr.readline())[1], SECRET) as one:
                await one.call_tool("charge", {"invoice": 1, "cents": 5})
            server.terminate()
            assert "Traceback" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert shop.effects == [["charge", 1, 5]]
