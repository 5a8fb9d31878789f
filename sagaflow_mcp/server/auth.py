"""Bearer tokens, static or JWT, as the SDK's verifier. Each gives a tenant, an actor and a role."""

import asyncio
import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import jwt
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from mcp.server.auth.provider import AccessToken
from pydantic import AfterValidator, AnyHttpUrl, BaseModel, ConfigDict, Field, model_validator

from sagaflow_mcp.console.hosting import is_loopback
from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.model.identity import Identity, Role
from sagaflow_mcp.model.records import DEFAULT_TENANT
from sagaflow_mcp.model.values import encode
from sagaflow_mcp.server import toml_files

_TOKEN_CHARACTERS_MIN = 16
_NAME_CHARACTERS_MAX = 200
_CLOCK_SKEW_SECONDS = 30
# No HMAC: with it, anyone who had the public key could sign.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


def _name(value: object) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= _NAME_CHARACTERS_MAX):
        raise ValueError(f"must be 1 to {_NAME_CHARACTERS_MAX} printable characters")
    return value


def _sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


Name = Annotated[str, AfterValidator(_name)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Token(_Settings):
    """A static token, given as itself, as the variable that holds it, or as its SHA-256."""

    actor: Name
    tenant: Name = DEFAULT_TENANT
    role: Role = "agent"
    token: str | None = Field(None, repr=False)
    env: str | None = None
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$")

    def fingerprint(self) -> str:
        if [self.token, self.env, self.sha256].count(None) != 2:
            raise ValueError(f"the token of {self.actor} needs exactly one of token, env and sha256")
        if self.sha256:
            return self.sha256.lower()
        value = os.environ.get(self.env) if self.env else self.token
        if value is None:
            raise ValueError(f"the variable {self.env}, which holds the token of {self.actor}, is not set")
        if len(value) < _TOKEN_CHARACTERS_MIN or not all("!" <= character <= "~" for character in value):
            raise ValueError(
                f"the token of {self.actor} must be {_TOKEN_CHARACTERS_MIN} or more ASCII characters without spaces"
            )
        return _sha256(value)


class Jwt(_Settings):
    """Tokens signed by an issuer. A claim's name may be a path, such as `realm_access.roles`."""

    issuer: str
    audience: Name
    jwks_url: AnyHttpUrl | None = None
    public_key: str | None = None
    tenant: Name | None = None  # for an issuer whose users are all one tenant
    tenant_claim: str = "tenant"
    actor_claim: str = "sub"
    role_claim: str = "role"
    approver_role: Name = "approver"

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if (self.jwks_url is None) == (self.public_key is None):
            raise ValueError("give exactly one of jwks_url and public_key")
        if self.jwks_url and self.jwks_url.scheme != "https" and not is_loopback(self.jwks_url.host or ""):
            raise ValueError("jwks_url must be https, or whoever is on the network could supply the keys")
        if self.public_key is not None:
            load_pem_public_key(self.public_key.encode())
        return self

    @cached_property
    def _published_keys(self) -> jwt.PyJWKClient:
        return jwt.PyJWKClient(str(self.jwks_url), timeout=5)

    def _key_for(self, token: str) -> jwt.Key | jwt.PyJWK:
        if self.public_key is None:
            return self._published_keys.get_signing_key_from_jwt(token)
        # The token only chooses among the algorithms that fit this key, and `decode` refuses one that is not listed.
        return jwt.Key.load(self.public_key, jwt.get_unverified_header(token).get("alg", ""))

    def verified_claims(self, token: str) -> dict[str, Any]:
        """May fetch the issuer's keys, so it blocks."""
        return jwt.decode(
            token,
            self._key_for(token),
            algorithms=_ALGORITHMS,
            audience=self.audience,
            issuer=self.issuer,
            leeway=_CLOCK_SKEW_SECONDS,
            options={"require": ["exp"]},
        )

    def identity(self, claims: dict[str, Any]) -> Identity:
        roles = _claim(claims, self.role_claim)
        if isinstance(roles, str):
            roles = roles.split() if self.role_claim in ("scope", "scp") else [roles]
        approves = isinstance(roles, list) and self.approver_role in roles
        tenant = self.tenant or _named_by(claims, self.tenant_claim)
        return Identity(tenant, _named_by(claims, self.actor_claim), "approver" if approves else "agent")


def _claim(claims: dict[str, Any], name: str) -> Any:
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if isinstance(claims.get(first), dict) else None


def _named_by(claims: dict[str, Any], name: str) -> str:
    value = _claim(claims, name)
    try:
        return _name(str(value) if type(value) is int else value)
    except ValueError as error:
        raise ValueError(f"its claim {name!r} {error}") from None


class Auth(_Settings):
    """Who may call a server over HTTP. `url` is the address that they use, such as https://tools.example.com."""

    tokens: list[Token] = []
    jwt: Jwt | None = None
    url: AnyHttpUrl | None = None

    @model_validator(mode="after")
    def _admits_someone(self) -> Self:
        if not self.tokens and self.jwt is None:
            raise ValueError("give [[tokens]] or [jwt], or nobody could call")
        if len(self._by_fingerprint) < len(self.tokens):
            raise ValueError("two entries have the same token")
        if self.url and (self.url.path or "/") != "/":
            raise ValueError("url must be a scheme, a host and perhaps a port, with no path")
        return self

    @cached_property
    def _by_fingerprint(self) -> dict[str, Identity]:
        return {one.fingerprint(): Identity(one.tenant, one.actor, one.role) for one in self.tokens}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return toml_files.load(Path(path), cls, UsageError)

    async def verify_token(self, token: str) -> AccessToken | None:
        identity, claims = self._by_fingerprint.get(_sha256(token)), {}
        if identity is None and self.jwt is not None:
            try:
                claims = await asyncio.to_thread(self.jwt.verified_claims, token)
                identity = self.jwt.identity(claims)
            except (jwt.PyJWTError, ValueError, TypeError) as error:
                logger.warning("A token was refused: %r", str(error)[:200])
        if identity is None:
            return None
        return AccessToken(
            token=token,
            # The SDK ties a session to this, so a namesake in another tenant or role cannot use the session.
            client_id=encode(list(identity)),
            scopes=[],
            subject=identity.actor,
            claims={**claims, "tenant": identity.tenant, "role": identity.role},
        )
