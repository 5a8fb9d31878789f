"""What is taken for a secret, what is left for an approver to read, and that nothing is lost on the way."""

import copy
import json
import time
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagaflow_mcp.engine.vault import Vault
from sagaflow_mcp.model import masking, stored
from sagaflow_mcp.model.errors import SagaFlowError
from sagaflow_mcp.model.masking import MASK, mask_text
from sagaflow_mcp.model.values import encode, excess

VAULT = Vault("k" * 32)
SECRET = "Zq7planted9Xw"


def shown(value, fields=()):
    return stored.excerpt(VAULT.pack(value, fields, inline=True))


@pytest.mark.parametrize(
    "name",
    [
        *("password", "PassWord", "pAsSwOrD", "DB_PASS", "new_password", "password_confirmation", "passphrase"),
        *("apiKey", "APIKey", "X-Api-Key", "aws_secret_access_key", "clientSecret", "refresh_token", "access_tokens"),
        *("Authorization", "Set-Cookie", "cardNumber", "cvv", "pin", "private_key", "password2", "credentials"),
    ],
)
def test_a_field_named_like_a_credential_is_masked_at_any_depth(name):
    assert shown({"a": [{"b": {name: SECRET}}]}) == {"a": [{"b": {name: MASK}}]}


@pytest.mark.parametrize(
    "name",
    [
        *("key", "idempotency_key", "author", "max_tokens", "next_page_token", "passenger", "shipping", "bypass"),
        *("secret_name", "secretArn", "password_policy", "password_changed_at", "token_type", "keyword", "secretary"),
    ],
)
def test_an_ordinary_field_is_shown(name):
    assert shown({name: "prod-db-7"}) == {name: "prod-db-7"}


@pytest.mark.parametrize(
    "text",
    [
        *("postgres://app:{}@db.example/x", "redis://:{}@cache.example", "amqp://app:a@{}@queue.example/"),
        *("https://api.example/v1?api_key={}&page=2", "export GITHUB_TOKEN={}", "password = '{}'", "password: {}"),
        *('{{"Password": "{}"}}', '{{"secret":"a \\" {}"}}', "{{'token': '{}'}}", "Authorization: Bearer {}"),
        *("mysql --password {} shop", "deploy --access-token={}", "Server=db;Uid=app;Pwd={};"),
        *("STRIPE=sk_live_{}", "use ghp_{} for this", "sk-ant-api03-{}", "DB_PASS={}"),
    ],
)
def test_a_credential_in_text_is_masked(text):
    hidden = mask_text(text.format(SECRET))
    assert SECRET not in hidden
    assert hidden.count(MASK) == 1


@pytest.mark.parametrize(
    "text",
    [
        "Your password: please change it. The secret is patience.",
        "first_pass = scan\n-----BEGIN PRIVATE KEY-----\nreboot\n-----END PRIVATE KEY-----",
        "https://shop.example:8443/a?mail=a@b.example and git@host.example:team/repo.git",
        "https://real-host.example:443?x@decoy.example",
        'TOKEN="$(rm -r data)" deploy',
        "TOKEN=$(rm -r data) PASSWORD=`reboot` SECRET=${OTHER} API_KEY=$API_KEY",
        "echo 'password='; rm -r data; echo ''",
        "echo 'password='x && rm -r data && echo ''",
        "token = fetch_token(user)\nif token == other: secret = table[name]",
        'def login(password: str, token: Optional[str]): return {"token": null}',
        "PWD=/srv/shop docker login --password-stdin",
    ],
)
def test_text_that_only_looks_like_a_credential_is_shown(text):
    assert shown({"text": text}) == {"text": text}


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\\n"])
def test_the_lines_of_a_private_key_are_masked(line_break):
    begin, end = "-----BEGIN OPENSSH PRIVATE KEY-----" + line_break, "-----END OPENSSH PRIVATE KEY-----"
    assert mask_text(begin + line_break.join(["Ab3+" * 16, "Cd4/" * 16, "Zw==", end])) == begin + MASK + end


def test_only_the_credential_is_cut_out_of_a_command():
    assert mask_text("open('postgres://app:s3cr'3t@db.example/a')") == "open('postgres://app:***@db.example/a')"
    assert mask_text(command := "curl 'http://a:b';reboot;'@host.example'") == command
    assert mask_text("TOKEN=abc123|sh; curl https://app:pw12@host.example/a") == (
        "TOKEN=***|sh; curl https://app:***@host.example/a"
    )


def test_named_values_and_command_line_flags():
    value = {"env": [{"name": "DB_PASSWORD", "value": "a"}, {"name": "MODE", "value": "b"}]}
    assert [one["value"] for one in shown(value)["env"]] == [MASK, "b"]
    assert shown(["--token", "a", "--no-password", "shop"]) == ["--token", MASK, "--no-password", "shop"]


def test_a_login_hides_its_password_elsewhere_but_not_its_user():
    value = {"auth": {"user": "billing", "pass": SECRET}, "to": "billing@shop.example", "note": f"is {SECRET}"}
    assert shown(value) == {"auth": MASK, "to": "billing@shop.example", "note": f"is {MASK}"}


def test_a_short_secret_is_hunted_only_as_a_word():
    value = {"pin": "1234", "password": "test", "cents": 51234, "note": "latest invoice 51234, not 1234 or test"}
    assert shown(value) == {**value, "pin": MASK, "password": MASK, "note": "latest invoice 51234, not *** or ***"}
    assert shown({"password": "password"}) == {"password": MASK}


def test_an_echo_is_found_however_it_is_spelt_or_cut():
    secret = 'p@ss "é/wörd\\9'
    for spelling in (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret), quote(secret, safe="")):
        assert mask_text(f"bad {spelling}", {secret}).strip("'\"").replace('"', "").replace("'", "") == f"bad {MASK}"
    long = "".join(f"{n:02}x" for n in range(30))
    assert mask_text(f"got {long[:20]}...{long[-20:]}", {long}) == "got ***...***"


def test_secrets_used_as_keys_swallow_no_value():
    value = {"secrets": ["first-word", "other-word"], "cents": {"first-word": 1, "other-word": 2}}
    assert shown(value)["cents"] == {"*** (1)": 1, "*** (2)": 2}
    assert VAULT.unpack(VAULT.pack(value)) == value


def test_many_secrets_are_all_hunted():
    users = [{"password": f"pw{n}x{n}planted", "note": f"set to pw{n}x{n}planted."} for n in range(300)]
    assert shown(users) == [{"password": MASK, "note": "set to ***."}] * 300


names = st.sampled_from(["password", "Token", "auth", "name", "value", "to", "0", SECRET]) | st.text(max_size=6)
bits = st.sampled_from(
    [SECRET, "password=", "token: ", "://a:", "@", "'", '"', MASK, " ", "\n", "\0", "\ud800", "--token"]
)
texts = st.lists(bits | st.text(max_size=5), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=4),
)


@given(values)
def test_unmask_puts_back_what_mask_took_and_mask_changes_nothing(value):
    original = copy.deepcopy(value)
    masked, taken = masking.mask(value, {"to"}, {SECRET})
    assert encode(value) == encode(original)
    assert SECRET not in encode(masked)
    assert encode(masking.unmask(*json.loads(encode([masked, taken])))) == encode(original)


@given(values, st.sampled_from([0, 5000]))
def test_unpack_gives_back_what_was_packed_and_the_stored_text_holds_no_secret(value, padding):
    whole = {"apiKey": SECRET, "rest": value, "padding": "." * padding}
    text = VAULT.pack(whole)
    body = text.body.decode() if isinstance(text, stored.Large) else text
    assert SECRET not in text + body
    assert (text + body).isascii()
    assert encode(VAULT.unpack(body)) == encode(whole)


@given(values)
def test_an_edit_that_changes_another_field_keeps_every_secret(value):
    whole = {"rest": value, "cents": 1}
    masked = shown(whole)
    assert encode(masking.keep_secrets({**masked, "cents": True}, masked, whole)) == encode({**whole, "cents": True})


@given(values)
def test_what_was_hidden_can_be_told_from_the_stored_value(value):
    whole = [value, f"<{SECRET}>"]
    assert SECRET in set(masking.hidden_texts(masking.mask(whole, known={SECRET})[0], whole))


def test_an_edit_never_moves_a_secret_to_another_item_or_stores_the_mask():
    whole = {"users": [{"user": "a", "password": "first-secret"}, {"user": "b", "password": "other-secret"}]}
    masked = shown(whole)
    assert masking.keep_secrets({"users": masked["users"][::-1]}, masked, whole) == {"users": whole["users"][::-1]}
    assert masking.keep_secrets({"users": masked["users"][1:]}, masked, whole) == {"users": whole["users"][1:]}
    with pytest.raises(ValueError, match="type that value in full"):
        masking.keep_secrets({"people": masked["users"]}, masked, whole)


def test_another_key_cannot_read_a_secret():
    with pytest.raises(SagaFlowError, match="key that is lost"):
        Vault("x" * 32).unpack(VAULT.pack({"password": SECRET}))


AWKWARD = {
    **{
        unit: lambda n, unit=unit: unit * (n // len(unit))
        for unit in (
            "token=",
            'token="',
            "token='a",
            'token=\\"',
            "://a:",
            "://",
            "--a-",
            "token: a",
            "pass",
            "token=a(",
        )
    },
    "an unclosed quote": lambda n: 'token="' + "\\\\" * (n // 2),
    "a URL with no @": lambda n: "://a:" + "1" * n,
    "a long name": lambda n: {"password_" * (n // 9): "x"},
    "many secrets": lambda n: [{"password": f"planted-{i}", "note": f"is planted-{i}"} for i in range(n // 50)],
    "secrets of every length": lambda n: {"secrets": ["a" * i + "b" for i in range(int(n**0.5))], "t": "a" * (n // 9)},
    "one secret everywhere": lambda n: {"password": "a" * 30, "text": "a" * n},
    "secrets under a long key": lambda n: {"k" * (n // 2): [{"pin": 1}] * (n // 50)},
}


@pytest.mark.parametrize("shape", AWKWARD)
def test_masking_is_linear(shape):
    """In processor time, which other programs' load does not move: 20 times the size would be 400 times the cost."""

    def cost(size):
        value, started = {"hint": "token", "value": AWKWARD[shape](size)}, time.process_time()
        text = VAULT.pack(value, inline=True)
        assert len(text) < 20 * size
        return time.process_time() - started

    assert cost(200_000) < 100 * max(cost(10_000), 0.003)


def test_a_value_that_contains_itself_many_times_is_refused_without_being_expanded():
    loop = []
    loop += [loop] * 1000
    assert "larger than" in excess(loop, max_bytes=2**20, max_depth=64)


@given(values)
def test_the_measured_size_is_never_far_over_the_real_one(value):
    assert excess(value, max_bytes=2 * len(encode(value)) + 4, max_depth=64) is None


def test_numbers_count_at_their_written_size():
    assert "larger than" in excess([10**18, 0.1234567890123] * 100, max_bytes=3000, max_depth=64)
