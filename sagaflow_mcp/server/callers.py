"""Who a verified token says is calling."""

from mcp.server.auth.provider import AccessToken

from sagaflow_mcp.model.identity import Identity, Role


def identity_of(token: AccessToken, default_tenant: str) -> Identity:
    """Any verifier can give a tenant and a role, as the claims `tenant` and `role`."""
    claims = token.claims or {}
    tenant = default_tenant if claims.get("tenant") is None else str(claims["tenant"])
    role: Role = "approver" if claims.get("role") == "approver" else "agent"
    return Identity(tenant, token.subject or token.client_id, role)
